#!/usr/bin/env bash
# install.sh FOLDER: the real NDIF server and its services, for tests. Needs Debian, root and micromamba.
set -euo pipefail
folder=${1:?name a folder}
[ -f "$folder/installed" ] && exit

if ! compgen -G '/usr/lib/postgresql/*/bin/initdb' > /dev/null || ! command -v ip > /dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq postgresql iproute2 > /dev/null
fi
micromamba create -q -y -p "$folder/env" -c conda-forge python=3.12 'pytorch=2.13.0=cpu_mkl*' redis-server seaweedfs pip numpy
"$folder/env/bin/python" -m pip install -q 'ndif[api,ray]==0.1.2' torch==2.13.0 nnsight==0.8.1 transformers==5.22.2 asyncpg pillow
# The server's sandbox does not inherit this setting, and would wait for the Hub.
echo 'import os; os.environ["HF_HUB_OFFLINE"] = "1"' > "$folder/env/lib/python3.12/site-packages/offline.pth"
touch "$folder/installed"
