#!/usr/bin/env bash
# The real federations of docs/results.md:  results/federations.sh NAME --config.data.name=PATH [FLAGS]
# It leaves the table in results/federations_NAME.csv. Each preset says where to get its data.
set -euo pipefail
cd "$(dirname "$0")/.."

batch=model.norm=batch,statistics.policy
variants=(--variant=layer:model.norm=layer --variant=batch:model.norm=batch
  --variant=freeze:$batch=freeze --variant=hybrid:$batch=hybrid,statistics.hybrid_rate=0.1
  --variant=group:model.norm=group --variant=none:model.norm=none --variant=fedwon:model.norm=fedwon
  --variant=fedbn:$batch=fedbn "--variant=private head:model.norm=batch,model.private=head")

case "${1-}" in
  hospitals)
    flags=(--config=hospitals "${variants[@]}"
      --config.data.validation_fraction=0.2 --tune=client.learning_rate=0.003,0.01,0.03,0.1) ;;
  office)
    flags=(--config=office_caltech "${variants[@]}" --variant=whitened:model.norm=whitened
      --config.model.pretrained= --config.model.name=cnn --config.data.resize=32 --config.rounds=40
      --config.eval_every=2 --config.data.validation_fraction=0.15
      --tune=client.learning_rate=0.003,0.01,0.03) ;;
  *)
    echo "NAME is one of: hospitals office" >&2
    exit 2 ;;
esac

workdir="${RUNS:-runs}/federations_$1"
python launch.py "${flags[@]}" --config.diagnostics.every=0 --config.server.average_decay=0.8 \
  --sweep=seed=0,1,2 --workdir="$workdir" "${@:2}"
cp "$workdir/table.csv" "results/federations_$1.csv"
# The table has only the means of the clients' scores, and a paired lead needs each seed's.
python results/summarize.py "$workdir" "results/federations_$1_runs.csv"
