#!/usr/bin/env bash
# Trains one experiment of docs/results.md, and writes its summary to runs/NAME/NAME.csv:
#   results/run.sh NAME [more flags, such as --config.data.name=PATH]
# With PUBLISH=1 it replaces results/NAME.csv.
# Repeating the command resumes the experiment. A larger --config.rounds extends it.
set -euo pipefail
cd "$(dirname "$0")/.."
source results/common.sh

validated=(--config=paper_cnn --config.rounds=500 --config.data.validation_fraction=0.1)
case "${1-}" in
  headline)  # Seed 0 is left out, because whitened and the smoothing were chosen on it.
    flags=("${validated[@]}" --config.diagnostics.every=0 --config.evaluation.clients=0
      --config.server.average_decay=0.9 --sweep=seed=1,2,3 --variant=layer:model.norm=layer
      --variant=whitened:model.norm=whitened --variant=batch:model.norm=batch
      --variant=layer-smoothed:model.norm=layer,model.cnn_smoothing=0.65
      --variant=whitened-smoothed:model.norm=whitened,model.cnn_smoothing=0.65
      --variant=dense-layer:model.norm=batch,model.norm_overrides=dense:layer
      --variant=freeze:model.norm=batch,statistics.policy=freeze) ;;
  ceiling)  # A round is one epoch over all the clients' images.
    flags=("${validated[@]}" --config.diagnostics.every=0 --config.evaluation.clients=0
      --config.partition.centralized=true --config.client.epochs=1 --config.rounds=30
      --config.eval_every=3 --config.server.average_decay=0.8 --sweep=seed=1,2,3
      --variant=layer:model.norm=layer --variant=whitened:model.norm=whitened
      --variant=batch:model.norm=batch) ;;
  authors_scripts)  # The released code's clients and batches, which are not the paper's.
    flags=("${validated[@]}" --config.diagnostics.every=0 --config.evaluation.clients=0
      --config.server.average_decay=0.9 --sweep=seed=1 --config.model.norm=layer
      --config.partition.examples_per_class=200 --config.client.batch_size=32) ;;
  mcmahan_iid | mcmahan_shards)
    flags=(--config="$1" --sweep=client.learning_rate=0.0464,0.1,0.215) ;;
  niid_dirichlet | niid_classes)
    flags=(--config="$1") ;;
  cnn)
    flags=(--config=paper_cnn --config.rounds=1000
      --sweep=model.norm=layer,batch,none,group,instance,batch_fixed) ;;
  policies)
    flags=("${validated[@]}" --config.model.norm=batch --config.statistics.hybrid_rate=0.002
      --sweep=statistics.policy=average,recompute,freeze,hybrid,shared,sync,fedbn,local,pooled) ;;
  hybrid_rate)
    flags=("${validated[@]}" --config.model.norm=batch --config.statistics.policy=hybrid
      --sweep=statistics.hybrid_rate=0.1) ;;
  other_norms)
    flags=("${validated[@]}" --sweep=model.norm=layer,none) ;;
  parts)
    batch=statistics.policy
    flags=("${validated[@]}" --plugin=results/cause_plugins.py --config.rounds=200
      --config.diagnostics.every=0 --config.server.average_decay=0.9 --sweep=seed=0,1,2
      --config.model.norm=batch --ablate=layer --variant=dense:model.norm_overrides=conv:layer
      --variant=backward-mean:$batch=constant_backward
      --variant=backward-variance:$batch=constant_backward,statistics.constant_moment=var
      --variant=forward-mean:$batch=global_forward
      --variant=forward-both:$batch=global_forward,statistics.forward_variance=true) ;;
  resnet_parts)
    flags=(--config=paper_cnn --config.model.name=resnet20 --config.data.resize=16
      --config.rounds=120 --config.eval_every=12 --config.client.epochs=1
      --config.client.batch_size=20 --config.client.learning_rate=0.05 --config.diagnostics.every=0
      --config.evaluation.clients=0 --config.server.average_decay=0.9 --sweep=seed=1
      --config.model.norm=batch --ablate=layer --variant=layer:model.norm=layer) ;;
  rivals)
    batch=model.norm=batch,statistics.policy
    flags=("${validated[@]}" --config.diagnostics.every=0 --config.server.average_decay=0.9
      --sweep=seed=0,1,2 --variant=layer:model.norm=layer --variant=whitened:model.norm=whitened
      --variant=fedwon:model.norm=fedwon --variant=hybrid:$batch=hybrid,statistics.hybrid_rate=0.1
      --variant=freeze:$batch=freeze,statistics.freeze_round=101,diagnostics.every=50
      --variant=hbn:$batch=hbn,client.clip_norm=10) ;;
  full_length)
    flags=(--config=best_cnn --config.eval_every=50 --config.evaluation.clients=0
      --config.diagnostics.every=0 --variant=layer:model.norm=layer,model.cnn_smoothing=0
      --variant=best_cnn) ;;
  failure_map)
    flags=(--config=results/failure_map.py) ;;
  *)
    echo "NAME is one of: headline ceiling authors_scripts mcmahan_iid mcmahan_shards" \
      "niid_dirichlet niid_classes cnn policies hybrid_rate other_norms parts" \
      "resnet_parts rivals full_length failure_map" >&2
    exit 2 ;;
esac

train "$@"
if [ "$1" = failure_map ]; then  # The report's table has the scores at the tuned rates.
  cp "$workdir/table.csv" "$summaries/$1.csv"
else
  python results/summarize.py "$workdir" "$summaries/$1.csv"
fi
