#!/usr/bin/env bash
# The unseen clients of docs/results.md:  results/new_clients.sh NAME --config.data.name=PATH [FLAGS]
# With PUBLISH=1 it replaces results/new_clients_NAME.csv. Each preset says where to get its data.
set -euo pipefail
cd "$(dirname "$0")/.."
source results/common.sh

case "${1-}" in
  pacs)
    flags=(--sweep=partition.unseen=art_painting,cartoon,photo,sketch
      --tune=client.learning_rate=0.015,0.05,0.15) ;;
  activity)
    flags=(--config.partition.unseen=0.3 --tune=client.learning_rate=0.005,0.015,0.05) ;;
  hospitals)
    flags=("--sweep=partition.unseen=Budapest,Cleveland,Long Beach,Switzerland"
      --config.evaluation.headline=accuracy --tune=client.learning_rate=0.003,0.01,0.03,0.1) ;;
  *)
    echo "NAME is one of: pacs activity hospitals" >&2
    exit 2 ;;
esac

flags+=(--config="$1" --config.data.validation_fraction=0.15 --config.diagnostics.every=0
  --config.eval_every=0 --sweep=seed=0,1,2
  --variant=layer:model.norm=layer --variant=batch:model.norm=batch
  --variant=fedbn:model.norm=batch,statistics.policy=fedbn --variant=fedwon:model.norm=fedwon
  --variant=alone:model.norm=layer,partition.local=true)
train "new_clients_$1" "${@:2}"
python results/summarize_unseen.py "$workdir" "$summaries/new_clients_$1.csv"
