#!/usr/bin/env bash
# serve.sh FOLDER COMMAND...: runs the command beside an NDIF server that hosts GPT-2, which must be in the model cache.
#
# Both live in namespaces of their own. The only network is loopback, because Ray sends a usage report even when told
# not to. When the command ends, so does every service.
set -euo pipefail
if [ $$ != 1 ]; then
  exec unshare --net --pid --fork --mount-proc --kill-child bash "$0" "$@"
fi
folder=$(realpath "${1:?name the folder that install.sh filled}")
here=$(realpath "$(dirname "$0")")
shift
ip link set lo up
run=$(mktemp -d)
trap 'rm -rf "$run"' EXIT
chmod 755 "$run"
export HF_HUB_OFFLINE=1 NO_PROXY=127.0.0.1 no_proxy=127.0.0.1
# These keys exist only in the database below.
export GLASSBOX_TEST_NDIF=http://127.0.0.1:8001
export GLASSBOX_TEST_ORDINARY_KEY=11111111-1111-1111-1111-111111111111
export GLASSBOX_TEST_TRUSTED_KEY=22222222-2222-2222-2222-222222222222

database() {
  local bin as_nobody=(setpriv --reuid=nobody --regid=nogroup --clear-groups)
  bin=$(printf '%s\n' /usr/lib/postgresql/*/bin | tail -n 1)
  install -d -o nobody pg
  "${as_nobody[@]}" "$bin/initdb" -D pg -U ndif -A trust
  "${as_nobody[@]}" "$bin/pg_ctl" -D pg -w -o "-h 127.0.0.1 -k '' -c shared_buffers=8MB" start
  "$bin/psql" -h 127.0.0.1 -U ndif postgres <<SQL
create table users as select 1 user_id, 'test@example.invalid'::text email;
create table user_tags as select 1 user_tag_id, 'trusted'::text as name;
create table keys(key_id uuid, user_id int);
insert into keys values ('$GLASSBOX_TEST_ORDINARY_KEY', 1), ('$GLASSBOX_TEST_TRUSTED_KEY', 1);
create table key_user_tag_assignments as select '$GLASSBOX_TEST_TRUSTED_KEY'::uuid key_id, 1 user_tag_id;
SQL
}

services() {
  cd "$run"
  export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}
  export HOME=$run PATH=$folder/env/bin:$PATH PYTHONPATH=$here PYTHONDONTWRITEBYTECODE=1 LANG=C.UTF-8
  export NNSIGHT_CONFIG=$run/nnsight.yaml AWS_EC2_METADATA_DISABLED=true GRPC_ENABLE_FORK_SUPPORT=0 OMP_NUM_THREADS=1
  export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=$GLASSBOX_TEST_NDIF/ping RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
  export RAY_enable_worker_prestart=0 RAY_memory_monitor_refresh_ms=0 RAY_enable_metrics_collection=0 RAY_worker_niceness=0
  export NDIF_REDIS_URL=redis://127.0.0.1:6379 NDIF_OBJECT_STORE_URL=http://127.0.0.1:9000 NDIF_INFLUX_ENABLED=false
  export NDIF_RAY_ADDRESS=ray://127.0.0.1:10001 NDIF_POSTGRES_URL=postgresql://ndif@127.0.0.1:5432/postgres
  export NDIF_MODEL_IMPORT_PATH=on_cpu.Model NDIF_CONTROLLER_IMPORT_PATH=on_cpu.Controller NDIF_SANDBOX_POOL_SIZE=1
  export NDIF_DEFAULT_DTYPE=float32 NDIF_DEFAULT_EXECUTION_TIMEOUT_SECONDS=300 NDIF_AUTOSCALING_MAX_REPLICAS=1
  export NDIF_HOST=$GLASSBOX_TEST_NDIF NDIF_MIN_NNSIGHT_VERSION=0.8.0 NDIF_STATUS_TTL_S=1
  export NDIF_DEPLOYMENTS='nnsight.modeling.transformers.TransformersModel:{"repo_id": "openai-community/gpt2", "revision": null, "task": "text-generation"}'
  echo 'APP: {PYMOUNT: false, REMOTE_LOGGING: false}' > nnsight.yaml
  echo '{}' > ray_bootstrap_config.yaml  # Without it, Ray asks the clouds' metadata hosts where it is.

  redis-server --bind 127.0.0.1 --save '' &
  mkdir s3
  # It keeps a core busy while idle, so it must give way to the model.
  AWS_ACCESS_KEY_ID=rustfsadmin AWS_SECRET_ACCESS_KEY=rustfsadmin nice -n 19 weed server -dir=s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 \
    -master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=30 -s3 -s3.port=9000 -s3.port.iceberg=0 &
  database
  ray get-auth-token --generate > /dev/null
  ray start --head --node-ip-address=127.0.0.1 --port=6385 --ray-client-server-port=10001 --include-dashboard=false \
    --disable-usage-stats --num-cpus=3 --num-gpus=1 --object-store-memory=200000000 --temp-dir="$run/ray" \
    --resources='{"head": 10, "cuda_memory_bytes": 4000000000, "cpu_memory_bytes": 4000000000}'
  RAY_ADDRESS=127.0.0.1:6385 python -m ndif.services.ray.deployments.controller.controller
  gunicorn --config python:ndif.services.api.gunicorn_conf --bind 127.0.0.1:8001 ndif.services.api.app:app
}

(services) > "$run/log" 2>&1 &
until curl -s -m 20 "$GLASSBOX_TEST_NDIF/status" | grep RUNNING > /dev/null; do
  if [ $SECONDS -gt 300 ] || ! kill -0 $! 2> /dev/null; then
    tail -n 50 "$run/log" >&2
    echo "The NDIF server did not start." >&2
    exit 1
  fi
  sleep 2
done
"$@" || {
  status=$?
  echo "The NDIF server's last warnings and errors:" >&2
  grep -h -E 'WARNING|ERROR|Error|runner' "$run/log" "$run"/ray/session_latest/logs/worker-*.{out,err} | tail -n 30 >&2 || true
  exit $status
}
