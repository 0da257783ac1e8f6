#!/usr/bin/env bash
# The real federations of docs/results.md:  results/federations.sh NAME --config.data.name=PATH [FLAGS]
# With PUBLISH=1 it replaces results/federations_NAME.csv. Each preset says where to get its data.
set -euo pipefail
cd "$(dirname "$0")/.."
source results/common.sh

batch=model.norm=batch,statistics.policy
common=(--variant=layer:model.norm=layer --variant=batch:model.norm=batch)
freeze=--variant=freeze:$batch=freeze
from_scratch=("$freeze" --variant=hybrid:$batch=hybrid,statistics.hybrid_rate=0.1
  --variant=group:model.norm=group --variant=none:model.norm=none --variant=fedwon:model.norm=fedwon)
whitened=--variant=whitened:model.norm=whitened
# These two are judged on each client's own test data.
personal=(--variant=fedbn:$batch=fedbn "--variant=private head:model.norm=batch,model.private=head")

case "${1-}" in
  hospitals)
    flags=(--config=hospitals "${from_scratch[@]}" "${personal[@]}"
      --config.data.validation_fraction=0.2 --tune=client.learning_rate=0.003,0.01,0.03,0.1) ;;
  writers)
    flags=(--config=mnist_writers "${from_scratch[@]}" "$whitened" --config.rounds=50
      --config.data.validation_fraction=0.05 --tune=client.learning_rate=0.02,0.06,0.2,0.6) ;;
  office)
    flags=(--config=office_caltech "${from_scratch[@]}" "${personal[@]}" "$whitened"
      --config.model.pretrained= --config.model.name=cnn --config.data.resize=32 --config.rounds=40
      --config.eval_every=2 --config.data.validation_fraction=0.15
      --tune=client.learning_rate=0.003,0.01,0.03,0.1) ;;
  office_pretrained)
    flags=(--config=office_caltech "$freeze" --config.rounds=6 --config.eval_every=0) ;;
  shakespeare)
    flags=(--config=shakespeare --variant=rms:model.norm=rms --variant=none:model.norm=none
      --config.rounds=100 --config.eval_every=0 --config.evaluation.clients=0) ;;
  *)
    echo "NAME is one of: hospitals writers office office_pretrained shakespeare" >&2
    exit 2 ;;
esac

flags=("${common[@]}" "${flags[@]}" --config.diagnostics.every=0 --config.server.average_decay=0.8
  --sweep=seed=0,1,2)
train "federations_$1" "${@:2}"
cp "$workdir/table.csv" "$summaries/federations_$1.csv"
# The table has only the means of the clients' scores, and a paired lead needs each seed's.
python results/summarize.py "$workdir" "$summaries/federations_$1_runs.csv"
