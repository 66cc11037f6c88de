"""Launch scripts are read as real bash runs them."""

import random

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


def test_damaged_scripts_give_an_answer_or_a_refusal(tmp_path):
    rng, read = random.Random(0), 0
    samples = [*IDIOMS.split("@@\n"), *(scripts.written(seed, tmp_path)[0].read_text() for seed in range(30))]
    for _ in range(COUNT * 3):
        text = rng.choice(samples)
        for _ in range(rng.randrange(1, 5)):
            at, other = rng.randrange(len(text) + 1), rng.choice(samples)
            start = rng.randrange(len(other))
            text = text[:at] + other[start : start + rng.randrange(12)] + text[at + rng.randrange(6) :]
        (tmp_path / "run.sh").write_text(text)
        try:
            read += lrshim.read(None, config=tmp_path / "run.sh", step=1).step
        except lrshim.LrshimError as error:
            assert "run.sh" in str(error) or "--" in str(error)
    assert read
