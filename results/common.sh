# What the scripts in this folder share. They source it from the repository's root.

# train NAME FLAGS... launches with "${flags[@]}" and FLAGS, and sets $workdir and $summaries.
# A workdir that has ever had other flags is another experiment. Its summaries stay in it, and take
# the place of the published ones only with PUBLISH=1.
train() {
  workdir="${RUNS:-runs}/$1"
  mkdir -p "$workdir"
  if [ $# -gt 1 ]; then echo "${*:2}" >>"$workdir/other_flags.txt"; fi
  python launch.py "${flags[@]}" --workdir="$workdir" "${@:2}"
  summaries=results
  if [ -e "$workdir/other_flags.txt" ] && [ "${PUBLISH-}" != 1 ]; then
    summaries=$workdir
    echo "The summary goes to $workdir. With PUBLISH=1 it would replace the one in results/." >&2
  fi
}
