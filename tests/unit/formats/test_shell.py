"""Launch scripts are read as real bash runs them."""

import random
import re
import shlex
from collections import Counter

import pytest

import lrshim
from lrshim.formats.shell.statements import followed
from lrshim.formats.shell.unknowns import is_known
from support import scripts
from support.scripts import COUNT

IDIOMS = r"""
A=1; B=2; torchrun $A/$B/c "$A"'$B' \$A "a\"b" $'x\ty' a\ b ""
@@
X="a  b"; E=; torchrun $X "$X" $E "$E" x$E ${E:-"c d"} "${E:-c d}" ${E-unset} ${X:+"$X"}
@@
P=/a/b.tar.gz; torchrun ${P##*/} ${P%/*} ${P%%.*} ${P#*.} ${P//a/_} ${P/#?/} ${P/%gz/xz} ${#P} ${P: -2} ${P:1:3} ${P^^}
@@
A=(x "y z" w); torchrun "${A[@]}" ${A[*]} "${A[*]}" ${#A[@]} "${A[@]:1}" ${A[-1]} "${A[@]/#/-}" ${!A[@]} $A
@@
A=(); torchrun a "${A[@]}" "${A[@]:-}" ${A[@]+"${A[@]}"} b
@@
A=(a b c); unset 'A[1]'; A[5]=f; A+=(g); torchrun "${A[@]}" "${!A[@]}"
@@
torchrun $((7 / 2)) $((-7 / 2)) $((-7 % 3)) $((2 ** 10)) $((1 << 4)) $((010)) $((0x1f)) $((1 ? 2 : 3)) $((2 ** 63))
@@
i=3; torchrun $((i++)) $((++i)) $((i *= 2)) $i $((i > 3 && i < 100)) $((10#08)) $((!i))
@@
f() { local a=$1; shift; torchrun "$a" "$@" $#; }; f 1 "2 3" 4
@@
set -- a "b c"; for w; do R+="[$w]"; done; torchrun "$R" "$*" $1
@@
torchrun {1..3} a{b,c}d {x} "{a,b}" '{"min_lr":1,"x":2}'
@@
IFS=,; L=a,b; torchrun $L "$L"
@@
IFS=, read -r A B <<< "1,2,3"; read C D <<< "  x  y z "; torchrun "$A" "$B" "$C" "$D"
@@
IFS=: read -ra P <<< "a:b:c"; torchrun "${P[@]}"
@@
printf '%s\n' --a 1 "b c" > flags; mapfile -t A < flags; torchrun "${A[@]}"
@@
printf 'a 1\nb 2\n' > flags; while read -r k v; do A+=" --$k $v"; done < flags; torchrun $A
@@
n=0; while [ $n -lt 3 ]; do n=$((n + 1)); [ $n = 2 ] && continue; R+=$n; done; until true; do R=no; done; torchrun $R
@@
set -- --lr 3 -x; while [[ $# -gt 0 ]]; do case "$1" in --lr) L=$2; shift 2 ;; *) shift ;; esac; done; torchrun $L
@@
[ a = a -o a = b -a a = c ] && A=1; [[ ! a == b && ( 1 -lt 2 || x ) ]] && B=1; [ ! -z x ] && C=1; torchrun $A $B $C
@@
f() { return 3; }; f || A=failed; f; ! f && B=negated; if f; then C=yes; else C=no; fi; torchrun $A $B $C
@@
export CMD="torchrun --a 1 \
  --b '2 3'"; bash -c "$CMD --c"
@@
CMD="torchrun --a 1 --b '2 3'"; eval $CMD
@@
CMD="torchrun --a 1 --b '2 3'"; $CMD
@@
A=1; export B=2; bash -c 'torchrun "$B" $0 $1' zero one
@@
cat > inner.sh <<'END'
torchrun "$@" "$X"
END
X=5 bash inner.sh 1 2
@@
V=1; cat <<-END > f
	a $V \$V $(echo b)
	END
torchrun $(cat f)
@@
torchrun --a 1\
2 --b \
  `# why` \
  3 > /dev/null --c 4 2>&1
@@
torchrun a#b "#c" \#d #e
@@
declare -A M; M[lr]=1; M["min lr"]=2; k=lr; torchrun ${M[$k]} "${M[min lr]}" ${M[none]:-3} ${#M[@]}
@@
A=1 B=$A; A=2 torchrun $A $B
@@
torchrun $(basename /a/b.c) $(dirname a/b/c) $(seq 2 4) $(echo "3 * 4" | bc 2>/dev/null || echo 12) $(expr 7 / 2)
@@
printf -v A '%s-%d' x 4; torchrun $A "$(printf '%s,' a b)" "$(echo -n a; echo b)"
@@
set -- -l 2 -v x; while getopts l:v o; do R+=$o$OPTARG; done; shift $((OPTIND - 1)); torchrun $R $1
@@
export A=1 B=2; echo 'torchrun $A ${B:-unset}' > inner.sh; env -u B A=3 bash inner.sh
@@
trap 'echo x' EXIT; set -euo pipefail; A=1; { A=2; }; (A=3); torchrun $A
"""


@pytest.mark.parametrize("text", IDIOMS.split("@@\n"), ids=lambda text: text.strip()[:30])
def test_a_command_gets_the_words_that_bash_gives_it(text, tmp_path):
    (tmp_path / "run.sh").write_text(text)
    unset = dict.fromkeys("RA", "")
    (command,) = followed(text, tmp_path / "run.sh", unset).started
    assert command.words[1:] == scripts.words_from_bash(tmp_path / "run.sh", unset)


@pytest.mark.parametrize(
    "text",
    [
        "torchrun $(hostname)",
        'torchrun $(python -c "print(1e-3)")',
        "A=$(echo 1 | sed s/1/2/); torchrun $A",
        "A=1; if grep -q x y; then A=2; fi; torchrun $A",
        "A=1; source missing.sh; torchrun $A",
        "A=1; [ -f missing ] && A=2; torchrun $A",
        "A=1; for f in *.txt; do A=2; done; torchrun $A",
        'A=1; f() { [ -n "$B" ] && return; A=2; }; f; torchrun $A',
        'A=1; while [ "$A" != "$B" ]; do A=$((A + 1)); done; torchrun $A',
        "A=1; read A; torchrun $A",
        "echo 1 > f; sed -i s/1/2/ f; torchrun $(cat f)",
        "torchrun $RANDOM",
        "C=(run/global_step*); torchrun ${#C[@]}",
        "cp other/README.md .; torchrun $(cat README.md)",
        "sed -i s/a/b/ *.md; torchrun $(cat README.md)",
        "python make.py --out README.md; torchrun $(cat README.md)",
    ],
)
def test_what_only_running_would_tell_stays_unknown(text):
    assert not is_known(followed(text, None, {}).started[-1].words[1])


def damaged_script(seed, folder):
    """Write a script with pieces of others spliced into it, and return its path and its job's environment."""
    rng, idioms = random.Random(seed), IDIOMS.split("@@\n")
    script, environment = scripts.written(seed, folder)
    whole = script.read_text()
    text = rng.choice([whole, rng.choice(idioms)])
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = rng.randrange(len(text) + 1), rng.choice([whole, rng.choice(idioms)])
        start = rng.randrange(len(other))
        text = text[:at] + other[start : start + rng.randrange(12)] + text[at + rng.randrange(6) :]
    script.write_text(text)
    return script, {**environment, "R": "", "A": ""}


def stays_in_its_folder(text):
    """True if the script redirects only to plain file names, and changes to no other folder. Bash runs no other."""
    harmless = r">\s*(&\d|/dev/null|[\w.]+)(?=[\s;)]|$)|\bcd \. "
    return not re.search(r">|\bcd\b", re.sub(harmless, " ", text))


def certain_launches(script, environment):
    """Return the words of each `torchrun`, or nothing if lrshim refuses the script or is unsure of a word."""
    try:
        started = followed(script.read_text(), script, environment).started
    except lrshim.LrshimError:
        return []
    launches = [command.words[1:] for command in started if command.words[0] == "torchrun"]
    return launches if all(is_known(word) for words in launches for word in words) else []


def schedule_in(script, environment):
    """Return a sample of the learning rates, or None after a refusal that names the file or a flag."""
    try:
        state = lrshim.read(None, config=script, step=1, env=environment)
    except lrshim.LrshimError as error:
        assert script.name in str(error) or "--" in str(error)
        return None
    return [state.lr(step) for step in range(1, 2000, 7)]


def test_damaged_scripts_are_read_as_bash_runs_them_or_refused(tmp_path):
    compared = Counter()
    for seed in range(COUNT * 3):
        (folder := tmp_path / str(seed)).mkdir()
        script, environment = damaged_script(seed, folder)
        text = script.read_text()
        launches, schedule = certain_launches(script, environment), schedule_in(script, environment)
        if not (launches or schedule) or not stays_in_its_folder(text):
            continue
        real, errors = scripts.launches_from_bash(script, environment)
        if not real:
            # lrshim may read past a line at which bash stops, and takes a misspelt torchrun for a launcher.
            assert errors or not launches, f"bash starts nothing for seed {seed}:\n{text}"
            continue
        if launches:
            assert launches == real, f"seed {seed}:\n{text}"
            compared["words"] += 1
        (folder / "plain.sh").write_text("\n".join(shlex.join(["torchrun", *words]) for words in real))
        # Bash's words may be no valid launch, as when an unset variable leaves a flag without its value.
        if schedule and (expected := schedule_in(folder / "plain.sh", {})):
            assert schedule == expected, f"seed {seed}:\n{text}"
            compared["schedules"] += 1
    # A reader that refused every script would pass the comparisons.
    assert compared["words"] > COUNT / 2 and compared["schedules"] > COUNT / 6, compared
