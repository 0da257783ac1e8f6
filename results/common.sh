# What the scripts in this folder share. They source it from the repository's root.

# train NAME FLAGS... launches with "${flags[@]}" and FLAGS, and sets $workdir and $summaries.
# The summaries stay in the workdir, and take the place of the published ones only with PUBLISH=1:
# the docs say on which data and by which rules those were measured, and a new run may differ.
train() {
  workdir="${RUNS:-runs}/$1"
  python launch.py "${flags[@]}" --workdir="$workdir" "${@:2}"
  summaries=results
  if [ "${PUBLISH-}" != 1 ]; then
    summaries=$workdir
    echo "The summary goes to $workdir. With PUBLISH=1 it would replace the one in results/." >&2
  fi
}
