import contextlib
import errno
import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest

from maskwork.cli.parser import COMMANDS
from maskwork.cli.results import in_words
from maskwork.config.schema.tasks import InferenceSettings
from maskwork.jobs.models import open_model
from maskwork.jobs.prepare.settings import schemas
from tests import runs


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    assert f"usage: maskwork {command}" in capsys.readouterr().out


@pytest.mark.parametrize("task", schemas())
def test_help_shows_the_everyday_settings_and_the_rest_on_request(task, cli, capsys):
    def shown(flag):
        with pytest.raises(SystemExit, match="0"):
            cli(task, flag)
        return re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE)

    everyday, everything = shown("--help"), shown("--help_all")
    assert {"data_path", "epochs", "help_all"} <= set(everyday) and len(everyday) < 25
    assert everything[: len(everyday)] == everyday and everything[-1] == "popart_options"
    assert set(everything) >= schemas()[task].model_fields.keys() - {"task"}


@pytest.mark.parametrize("command", ["fit", "evaluate", "predict", "embed", "probe", "compare"])
def test_a_command_that_trains_no_encoder_shows_few_flags_and_takes_none_of_training(command, cli, capsys):
    def shown(flag):
        with pytest.raises(SystemExit, match="0"):
            cli(command, flag)
        return set(re.findall(r"^  --(?!help_)(\w+)", capsys.readouterr().out, re.MULTILINE))

    own, data, hardware = map(shown, ["--help_all", "--help_data", "--help_hardware"])
    assert max(map(len, (own, data, hardware))) < 35 and "mask_root" in data - own and "pipeline" in hardware - own
    assert own | data | hardware >= InferenceSettings.model_fields.keys()
    assert not (own | data | hardware) & {"loss_scale", "rts", "gradient_accumulation_count"}


def test_graphcores_and_metas_flags_belong_to_the_scripts(cli, script, tmp_path):
    words = runs.command("classifier", tmp_path, max_steps=1)
    assert "Use --pool cls" in cli(*words, "--cls_token")[2]
    status, _, notices = script(*words, "--no_global_pool", "--nb_classes", 3, "--dist_eval")
    spec = open_model(tmp_path).spec
    assert (status, spec.pool, len(spec.outputs)) == (0, "cls", 3) and "dist_eval is not used" in notices


def test_flags_outside_the_help_are_taken_or_reported(cli, capsys):
    assert json.loads(cli("--json", "plan", "--task=finetune")[1])["task"] == "finetune"
    assert "Did you mean batch_size?" in cli("plan", "--batch-size", 4, 5, "--json")[2]
    for words in (["doctor", "--epochs", 1], ["plan", "stray"]):
        with pytest.raises(SystemExit, match="2"):
            cli(*words)
        assert "unrecognized arguments" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    script = "import sys, maskwork.cli as c; c.parser.build_parser(['plan'])[1].format_help();"
    script += "print({'torch', 'numpy'} & set(sys.modules))"
    assert runs.start(["-c", script]).communicate()[0] == "set()\n"


def test_mistakes_are_reported_together_before_anything_is_built(cli, tmp_path):
    data = runs.make_pictures(tmp_path / "few", 3)
    (tmp_path / "c.yaml").write_text("extends: mae_tiny\nmask_raito: 0.5\nepochs: -1\n")
    words = [
        "pretrain",
        "--config",
        tmp_path / "c.yaml",
        "--input_size",
        60,
        "--num_wrokers",
        2,
        "--output",
        tmp_path / "run",
    ]
    for folder, last in ((data, "fewer than one batch"), (tmp_path / "absent", "absent")):
        status, out, error = cli(*words, "--data_path", folder)
        assert (status, out) == (2, "") and "5 problems" in error and not (tmp_path / "run").exists()
        for part in ("Did you mean mask_ratio?", "Did you mean num_workers?", "epochs cannot be", "64x64 is", last):
            assert part in error


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("pretrain", "one of --data_path FOLDER and --generated_data"),
        ("pretrain --config mae_tinny", "Did you mean mae_tiny?"),
        ("pretrain --config finetune_tiny", "not for pretrain"),
        ("pretrain --generated_data --mixup 1", "mixup is a setting of finetune"),
        ("pretrain --generated_data --batch_size 24", "--batch_size 16 or 32, or --global_batch_size 48"),
        ("pretrain --generated_data --mask_ratio 0.999", "mask_ratio 0.999 keeps 0"),
        ("pretrain --generated_data --num_heads 5", "4 would"),
        ("pretrain --generated_data --resume", "--resume needs --output"),
        ("pretrain --generated_data --half --precision float32", "only one"),
        ("pretrain --generated_data --config ijepa_tiny --min_keep 10", "min_keep"),
        ("pretrain --generated_data --config vjepa_tiny --frames 7", "tubelet_size"),
        ("pretrain --generated_data --config mae_tiny_multiscale --batch_size 2", "--batch_multiple 16"),
        ("finetune --generated_data --aa sparkle", "aa cannot be"),
        ("finetune --generated_data --finetune ./absent", "absent"),
        ("inspect --generated_data --output x.txt", ".npz or .png"),
    ],
)
def test_a_mistake_names_its_cure(words, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, error = cli(*words.split(), "--max_steps", 2)
    assert status == 2 and message in error and not os.listdir()


def test_json_is_all_that_is_printed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, error = cli(
        "pretrain", *runs.flags(runs.settings_of("mae", print_freq=4)), "--json", "--no_norm_pix_loss"
    )
    summary = json.loads(out)
    assert status == 0 and summary["output"].startswith("runs/mae_tiny-") and "step 4/6" in error
    assert json.loads((tmp_path / summary["output"] / "summary.json").read_text()) == {"format_version": 1, **summary}
    lines = runs.records(summary["output"])
    assert [line["step"] for line in lines] == [1, 4, 6]
    assert list(lines[0]) == ["step", "epoch", "loss", "lr", "samples_per_s", "data_wait"]


def test_the_closing_summary_gives_a_command_that_works(cli, tmp_path):
    _, out, _ = cli(*runs.command("mae", tmp_path / "it's a $run"))
    words = shlex.split(out.splitlines()[-1])
    assert words[:2] == ["maskwork", "finetune"] and "\x1b" not in out
    assert cli(*words[1:], "--max_steps", 1, "--generated_length", 64, "--output", tmp_path / "next")[0] == 0


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    words = [sys.executable, runs.ROOT / "train_pretrain.py", *runs.command("mae", tmp_path)[1:]]
    process = subprocess.Popen(
        words, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    )
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0
    assert (
        re.search(r"6/6  loss \S+  lr \S+  \S+ images/s  wait \d+%  0:00:00 left", shown.decode())
        and b"step 2/6" not in shown
    )


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("pretrain --log config.yaml", ["log cannot be"]),
        ("pretrain --log Model.safetensors", ["log cannot be"]),
        ("pretrain --num_repeats 1000000000 --num_clips 1000000000", ["num_repeats", "num_clips"]),
        ("pretrain --num_repeats 10000 --generated_length 100000000", ["An epoch has"]),
        ("pretrain --fps 1e-320 --crop_ratio 1e-320 1e300", ["fps", "crop_ratio"]),
        ("pretrain --input_size 2896 --masking matmul", ["--masking gather"]),
        ("pretrain --pixel_range 5 5 --in_chans 513", ["LOW below HIGH", "in_chans"]),
        ("pretrain --pixel_range 0 1 2", ["LOW HIGH"]),
        ("pretrain --mean 0.1 0.2", ["each of the 3 channels"]),
        ("finetune --recount 1000000000 --aa nonsense --epochs -1", ["recount", "aa cannot", "epochs"]),
    ],
)
def test_wild_settings_are_all_refused_before_anything_is_made(flags, named, cli, tmp_path):
    status, _, error = cli(*flags.split(), "--generated_data", "--output", tmp_path / "run")
    assert status == 2 and all(word in error for word in named) and not (tmp_path / "run").exists()


def test_a_last_rate_that_cannot_act_gets_a_notice(cli):
    assert "with --lr_decay none: min_lr" in cli("plan", "--lr_decay", "none", "--min_lr", "1e-5")[2]


def test_a_class_name_stays_text(cli, tmp_path):
    data = runs.make_classes(tmp_path / "data", ("a\x1b[31m", "b\nFinished"))
    (data / "train/a\x1b[31m/0.jpg").write_bytes(b"")
    shown = "".join(cli(*runs.command("classifier", tmp_path / "run", data_path=data, log="log"))[1:])
    shown = shown.replace("\nFinished after", "") + (tmp_path / "run/log").read_text()
    shown += "".join(cli("evaluate", tmp_path / "run", "--data_path", data)[1:])
    shown += "".join(cli("predict", tmp_path / "run", data / "train/b\nFinished/1.jpg")[1:])
    assert "\x1b" not in shown and "\nFinished" not in shown and "b\\nFinished" in shown


def test_a_full_dev_shm_is_named(cli, tmp_path, monkeypatch):
    def no_room(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("multiprocessing.synchronize.SemLock.__init__", no_room)
    status, _, error = cli(*runs.command("mae", tmp_path, num_workers=1))
    assert status == 1 and "/dev/shm" in error


@pytest.mark.parametrize("value, shown", [(2.4e-7, "2.4e-07"), (0.0, "0"), (0.25, "0.25"), (1200.0, "1,200")])
def test_a_small_figure_is_not_printed_as_zero(value, shown):
    assert in_words("export", {"largest_difference": value}) == f"largest_difference: {shown}"
