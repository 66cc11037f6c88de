"""Writes launch scripts at random, and runs them in real bash with a trainer that only records its words."""

import os
import random
import re
import shutil
import signal
import subprocess

#: For a longer search: LRSHIM_SCRIPTS=5000
COUNT = int(os.environ.get("LRSHIM_SCRIPTS", "200"))

VALUES = {
    "lr": ["1e-3", "6e-4", "3.0e-4", "0.002"],
    "min-lr": ["1e-5", "3e-5", "0.00005"],
    "lr-warmup-iters": ["10", "40", "100"],
    "train-iters": ["1000", "1200", "2000"],
    "lr-decay-iters": ["600", "800", "900"],
    "lr-decay-style": ["cosine", "linear"],
    "global-batch-size": ["8", "16", "64"],
}
REQUIRED = ("lr", "train-iters", "global-batch-size")

#: Each leaves V in the variable N. W is another value.
SETTING = [
    "N=V",
    'export N="V"',
    "N=W\nN=V",
    "N=V # N=W",
    "readonly N=V",
    "declare N='V'",
    "true && N=V || N=W",
    "false && N=W || N=V",
    'N=V\n[ -z "$N" ] && N=W',
    "N=V\n[[ -n $N ]] || N=W",
    "N=V\n(N=W)",
    "N=V\nN=W true",
    "N=V\necho | N=W",
    "N=V\nunused_N() { N=W; }",
    "set_N() { N=$1; }\nset_N V",
    "N=V\nshadow_N() { local N=W; }\nshadow_N",
    "get_N() { echo V; }\nN=$(get_N)",
    "N=`echo V`",
    "N=$(printf %s V)",
    'K_N=big\nif [ "$K_N" = small ]; then N=W; elif [[ $K_N == b* ]]; then N=V; else N=W; fi',
    "K_N=7b\ncase $K_N in\n  1b|3b) N=W ;;\n  7*) N=V ;;\n  *) N=W ;;\nesac",
    "K_N=4\nif (( K_N > 8 )); then\n  N=W\nelse\n  N=V\nfi",
    "for N in W V; do :; done",
    "for X_N in V W; do N=$X_N; break; done",
    "L_N=(W V W)\nN=${L_N[1]}",
    "declare -A M_N=([a]=W [b]=V)\nK_N=b\nN=${M_N[$K_N]}",
    "T_N=run_V.cfg\nT_N=${T_N#run_}\nN=${T_N%.cfg}",
    "T_N=xx\nN=${T_N/xx/V}",
    "T_N=abV\nN=${T_N:2}",
    "T_N=V\nP_N=T_N\nN=${!P_N}",
    "unset N\nN=${N:-V}",
    "N=V\nN=${N:-W}",
    'N=\n: "${N:=V}"',
    "T_N=1\nN=${T_N:+V}",
    'eval "N=V"',
    "N=W\necho N=V > N.env\n. ./N.env",
    "read -r N <<< V",
    "N=V\n: <<'OLD'\nN=W\nOLD",
    'N=V\necho "a # b ... c" # N=W',
]
COUNTING = [
    "N=$((V * 4 / 4))",
    "T_N=V\nN=$(( T_N + 3 - 3 ))",
    'let "N = V + 1" N--',
    "N=W\n((N = V))",
    "N=$(expr V \\* 1)",
    "declare -i N=V-5\nN+=5",
    "N=0\nfor ((i = 0; i < 2; i++)); do N=$((N + V / 2)); done",
    "N=$[V]",
]
#: These depend on the job's environment.
INHERITING = [
    "N=${N:-V}",
    ': "${N:=V}"',
    'N=V\nif [ -n "$BIG" ]; then N=W; fi',
    'N=V\n[ "$BIG" = 1 ] && N=W',
    "case $BIG in 1) N=W ;; *) N=V ;; esac",
]
#: Each gives the flags F to the command through the text after the last `|`. G are flags that must not get there.
PASSING = [
    "|F",
    'N="F"|$N',
    'N="G"\nN="F"|${N}',
    'N=" "\nN+=" F"|$N',
    'N=""\nN="${N} F"|$N',
    'OLD_N="G"\nN="F"|$N',
    'N=(\n  F  # G\n  # G\n)|"${N[@]}"',
    "N=()\nN+=(F)|${N[@]}",
    'N=(F)\nif false; then N+=(G); fi|"${N[@]}"',
    'N="F"\nif [ 1 -gt 2 ]; then N="$N G"; fi|$N',
    "ON_N=1\nOFF_N=|${ON_N:+F} ${OFF_N:+G}",
    "flags_N() { echo F; }\nother_N() { echo G; }|$(flags_N)",
    "cat > N.txt <<END\nF\nEND|$(cat N.txt)",
    "echo F > N.txt|$(< N.txt)",
    'read -r -d "" N <<END\nF\nEND|$N',
    "|G F",
    '|--wandb-exp-name "run #2" F',
    "|`# G` F",
    'N="G"\nsource N.sh|$N',
]
#: C is the command.
STARTING = [
    "C",
    "C 2>&1 | tee log.txt",
    "C > log.txt 2>&1",
    "cd . && C",
    "C &\nwait",
    "exec C",
    "main() {\n  C\n}\nmain",
    'if [ -d . ]; then\n  C\nelse\n  echo "no folder"\nfi',
    "old() { torchrun pretrain_gpt.py --lr 9e-3 --train-iters 7; }\nC",
    "# torchrun pretrain_gpt.py --lr 9e-3\nC\nexit 0\ntorchrun pretrain_gpt.py --lr 9e-3 --train-iters 7",
    "echo torchrun pretrain_gpt.py --lr 9e-3 --train-iters 7\nOMP_NUM_THREADS=1 C",
]


def _filled(template, **parts):
    return re.sub(r"(?<![A-Z])[NVWFGC](?![A-Z])", lambda found: parts.get(found[0], found[0]), template)


def written(seed, folder):
    """The script's path, and the environment of its job."""
    rng, lines, pairs = random.Random(seed), ["#!/bin/bash", "#SBATCH --time 10"], []
    environment = {"BIG": rng.choice(["", "1"])}
    for flag, options in VALUES.items():
        if flag not in REQUIRED and rng.random() < 0.2:
            continue
        name, (value, other) = flag.upper().replace("-", ""), rng.sample(options, 2)
        styles = INHERITING if rng.random() < 0.02 else SETTING + (COUNTING if value.isdigit() else [])
        environment[name] = rng.choice(["", other])
        lines.append(_filled(rng.choice(styles), N=name, V=value, W=other))
        pairs.append((flag, rng.choice([f"--{flag} ${name}", f"--{flag}=${{{name}}}"]), other))
    rng.shuffle(pairs)
    words, cut = [], rng.randrange(1, len(pairs))
    for name, some in (("FIRST", pairs[:cut]), ("SECOND", pairs[cut:])):
        flags, wrong = " ".join(text for _, text, _ in some), " ".join(f"--{flag} {other}" for flag, _, other in some)
        (folder / f"{name}.sh").write_text(f'{name}="{flags}"\n')
        before, _, word = _filled(rng.choice(PASSING), N=name, F=flags, G=wrong).rpartition("|")
        lines.append(before)
        words.append(word)
    command = rng.choice([" ", " \\\n    "]).join(["torchrun pretrain_gpt.py", *words, "--bf16"])
    (folder / "launch.sh").write_text("\n".join([*lines, _filled(rng.choice(STARTING), C=command), ""]))
    return folder / "launch.sh", environment


#: The only real programs on a script's PATH. None of them writes to a file.
PROGRAMS = ("basename", "bash", "bc", "cat", "dirname", "env", "expr", "seq")


def launches_from_bash(script, environment):
    """Run a script in its folder, and return the words of each `torchrun` that it starts, and bash's errors."""
    tools = script.parent / "bin"
    tools.mkdir()
    for name in PROGRAMS:
        if program := shutil.which(name):
            (tools / name).symlink_to(program)
    (tools / "launches").touch()
    stand_ins = {"torchrun": f"printf '%s\\0' \"$@\" END-OF-LAUNCH >> '{tools}/launches'", "tee": "cat"}
    for name, code in stand_ins.items():
        (tools / name).write_text(f"#!/bin/sh\n{code}\n")
        (tools / name).chmod(0o755)
    options = {"cwd": script.parent, "env": {**environment, "PATH": str(tools)}, "stdin": subprocess.DEVNULL}
    options |= {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([tools / "bash", script], **options) as bash:
        try:
            errors = bash.communicate(timeout=10)[1].decode(errors="replace")
        except subprocess.TimeoutExpired:
            os.killpg(bash.pid, signal.SIGKILL)
            errors = "The script did not end."
    launches = (tools / "launches").read_text().split("END-OF-LAUNCH\0")[:-1]
    return [launch.split("\0")[:-1] for launch in launches], errors


def words_from_bash(script, environment):
    """Return the words of the one `torchrun` that a script starts."""
    (words,), _ = launches_from_bash(script, environment)
    return words
