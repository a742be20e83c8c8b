"""Places NDIF's model on the CPU, through the server's own import-path settings. All else is the server as it ships."""

from types import SimpleNamespace

import ray
import torch
from ndif.services.ray.deployments.controller import controller
from ndif.services.ray.deployments.controller.cluster import cluster
from ndif.services.ray.sandbox.model import SandboxModelDeployment
from nnsight.modeling.huggingface import HuggingFaceModel
from nnsight.modeling.mixins.remotable import Remotable


class CpuModel(SandboxModelDeployment):
    def load_from_disk(self):
        torch.cuda.synchronize = lambda *_, **__: None
        self.gpu_mem_bytes_by_id = {}
        options = {"dispatch": True, "dtype": self.dtype_name, "device": "cpu", **self.kwargs}
        model = HuggingFaceModel.from_model_key(self.model_key, **options)
        model._module.requires_grad_(False)
        return model


def nodes(**_):
    alive = (node for node in ray.nodes() if node["Alive"])
    return [
        SimpleNamespace(node_id=n["NodeID"], node_name=n["NodeName"], resources_total=n["Resources"], labels={})
        for n in alive
    ]


def actors(**_):
    return [SimpleNamespace(name=a["Name"], state=a["State"]) for a in ray._private.state.actors().values()]


def without_keywords(function):
    return staticmethod(lambda *args, **_: function(*args))


class OfflineController(controller._ControllerActor):
    def __init__(self, **options):
        # Ray's own lists need its dashboard, and sizing a model would ask the Hub.
        cluster.list_nodes, controller.list_actors = nodes, actors
        HuggingFaceModel._hub_parameter_count = staticmethod(lambda *_: None)
        # The server passes keywords that this nnsight no longer takes.
        Remotable.describe_checkpoint = without_keywords(Remotable.describe_checkpoint)
        Remotable.max_tp_size = without_keywords(Remotable.max_tp_size)
        super().__init__(**options)


@ray.remote(num_cpus=1, max_restarts=-1)
class Model(CpuModel):
    pass


@ray.remote(num_cpus=1, num_gpus=0, max_restarts=-1, resources={"head": 1})
class Controller(OfflineController):
    pass
