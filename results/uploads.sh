#!/usr/bin/env bash
# The comparisons of docs/uploads.md:  results/uploads.sh NAME --config.data.name=MNIST_FOLDER [FLAGS]
# NAME is private, public, faulty or compressed. With PUBLISH=1 it replaces results/uploads_NAME.csv.
set -euo pipefail
cd "$(dirname "$0")/.."
source results/common.sh
name=$1
shift

norms=(--variant=none:model.norm=none --variant=batch:model.norm=batch
  "--variant=frozen batch:model.norm=batch,statistics.policy=freeze"
  --variant=group:model.norm=group --variant=layer:model.norm=layer
  --config.server.clients_per_round=50 --config.rounds=60 --config.eval_every=5)
case $name in
  public) flags=("${norms[@]}") ;;
  private) flags=("${norms[@]}" --config.privacy.delta=1e-3 --sweep=privacy.epsilon=1,3,10
    --tune=privacy.clip_norm=0.05,0.15,0.5,1.5) ;;
  faulty) flags=(--config.model.norm=batch --config.rounds=30 --config.eval_every=3
    --config.data.client_feature= --config.partition.kind=dirichlet --config.client.max_steps=20
    --config.attack.fraction=0.1 --config.attack.target=statistics
    --sweep=attack.kind=none,sign_flip,variance --variant=mean
    --variant=median:server.aggregator=median "--variant=trimmed mean:server.aggregator=trimmed_mean"
    --variant=Krum:server.aggregator=krum "--variant=geometric median:server.aggregator=geometric_median") ;;
  compressed) flags=(--config.model.norm=batch --config.eval_every=5 --variant=uncompressed
    "--variant=8 bits:compression.kind=quantize"
    "--variant=2 bits:compression.kind=quantize,compression.bits=2"
    "--variant=top 10%:compression.kind=top_k"
    "--variant=top 1%:compression.kind=top_k,compression.fraction=0.01") ;;
  *) echo "Unknown comparison: $name" >&2 && exit 2 ;;
esac

flags=(--config=mnist_writers --config.model.name=cnn --config.client.learning_rate=0.05
  --config.data.validation_fraction=0.05 --config.diagnostics.every=0 --sweep=seed=0,1,2 "${flags[@]}")
train "uploads_$name" "$@"
cp "$workdir/table.csv" "$summaries/uploads_$name.csv"
