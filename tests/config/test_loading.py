import logging
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from maskwork import UserError
from maskwork.config.loading.layers import RECIPES, dump_config, recipe_names
from maskwork.errors import Problems
from maskwork.jobs.prepare.prepare_job import load_job
from maskwork.jobs.prepare.settings import load_config, schemas
from tests.runs import TEACHER

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
TEXT = "# caf\u00e9\nextends: mae_tiny\nblr: 5e-4\nseed: 010\nwandb_run_name: no\ninput_size:\n  - 32\n  - 48\n"


def load(source=None, task=None, **overrides):
    problems = Problems()
    config = load_config(task, source, overrides, problems)
    problems.raise_any()
    return config


def resolve(source, **overrides):
    given = {"generated_data": True, "generated_length": 10_000, **overrides}
    return SimpleNamespace(**load_job(None, source, given, needs_hardware=False).stored_settings())


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_resolves_and_survives_being_stored(name, tmp_path):
    assert (RECIPES / f"{name}.yaml").read_text().startswith("# ")
    a_slice = {"teacher": TEACHER, "embed_dim": 8, "num_heads": 1, "depth": 2, "mlp_ratio": 2}
    needed = {"slim": a_slice, "sliced": a_slice, "distill": {"teacher": TEACHER}, "continue": {"init_from": TEACHER}}
    needed["fitted"] = needed["masks"] = {"finetune": TEACHER}
    config = resolve(name, **next((given for word, given in needed.items() if word in name), {}))
    (tmp_path / "config.yaml").write_text(dump_config(vars(config)))
    assert "auto" not in (config.device, config.precision, config.masking, config.pipeline)
    assert resolve(tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace(" ", "\u00a0").replace("\n", " \n\n").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, tmp_path):
    (tmp_path / "my config.yml").write_bytes(saved)
    config = load(tmp_path / "my config.yml")
    assert (config.blr, config.seed, config.wandb_run_name, config.input_size) == (5e-4, 10, "no", (32, 48))
    assert config.model == "vit_mini_patch8"


def test_a_tab_in_quotes_is_part_of_the_value_and_long_blanks_are_no_burden(tmp_path):
    (tmp_path / "c.yml").write_text(f'wandb_run_name: "a\tb" # c\nlog: a{" " * 300_000}b\n')
    config = load(tmp_path / "c.yml")
    assert (config.wandb_run_name, len(config.log)) == ("a\tb", 300_002)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        ("- a", "name: value"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ('data_path: "C:\\Users\\me"', "single quotes"),
        ("input_size:\n\t- 32", "line 2 .*not tabs"),
        ("seed: 1\t# c", "line 1 .*not tabs"),
        ("extends: c.yml", "extends itself"),
        ("a: {seed: 1}\nb: {seed: 2}", "c.yml:a"),
        ("seed: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("format_version: 99", "Upgrade maskwork"),
        pytest.param(BOMB, "limit", id="anchors"),
        pytest.param("a: " + "[" * 2000, "not valid YAML", id="nesting"),
        pytest.param("#" * 2**21, "limit of 1 MiB", id="size"),
    ],
)
def test_a_bad_file_is_explained(text, message, tmp_path):
    (tmp_path / "c.yml").write_text(text)
    with pytest.raises(UserError, match=message):
        load(tmp_path / "c.yml")


def test_the_upper_layer_wins(tmp_path):
    assert load("mae_base", norm_pix_loss="off").norm_pix_loss is False
    assert load("ijepa_tiny", epochs=50).max_steps is None
    assert resolve("ijepa_tiny", blr=0.004, global_batch_size=32).lr == pytest.approx(0.0005)
    assert load("mae_base", epochs=20).warmup_epochs == 1
    assert load("finetune_base", aa="none").aa is None
    assert load(half=True).precision == "float16"
    (tmp_path / "c.yaml").write_text(dump_config(vars(resolve("mae_base", batch_size=16))))
    again = resolve(tmp_path / "c.yaml", batch_size=32, model="vit_small_patch16")
    assert (again.global_batch_size, again.gradient_accumulation_count, again.embed_dim) == (4096, 128, 384)
    assert resolve(tmp_path / "c.yaml", global_batch_size=256).lr == pytest.approx(1.5e-4)


@pytest.mark.parametrize(
    ("given", "split"),
    [
        ({}, (64, 64, 4096)),
        ({"batch_size": 8}, (8, 512, 4096)),
        ({"global_batch_size": 8}, (8, 1, 8)),
        ({"batch_size": 3, "gradient_accumulation_count": 5}, (3, 5, 15)),
        ({"batch_size": 3, "gradient_accumulation_count": 5, "replica": 4}, (3, 20, 60)),
    ],
)
def test_the_split_of_the_batch(given, split):
    config = resolve("mae_base", device="cpu", **given)
    assert (config.batch_size, config.gradient_accumulation_count, config.global_batch_size) == split
    assert config.lr == pytest.approx(1.5e-4 * split[2] / 256)


def test_settings_that_cannot_act_get_one_notice(caplog):
    with caplog.at_level(logging.INFO):
        resolve(
            "mae_tiny",
            device="cpu",
            rts=True,
            npred=2,
            max_n_scales=2,
            fps=3,
            pipeline="auto",
            ipus=2,
        )
    for name in ("rts", "npred", "max_n_scales", "fps", "pipeline"):
        assert sum(name in message for message in caplog.messages) == 1, name


scalars = (
    st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.text("0123456789.x -e[]{}:auto", max_size=6)
)
values = scalars | st.lists(scalars, max_size=4) | st.dictionaries(st.text("ab", max_size=2), scalars, max_size=2)


@quick
@given(st.sampled_from(sorted(schemas())), st.data())
def test_any_values_give_a_configuration_or_a_clear_error(task, data):
    names = st.sampled_from(sorted(set(schemas()[task].model_fields) - {"finetune", "init_from", "data_path"}))
    overrides = data.draw(st.dictionaries(names, values, min_size=1, max_size=2))
    try:
        job = load_job(task, None, {"generated_data": True, **overrides}, needs_hardware=False)
    except UserError as error:
        assert len(str(error)) > 20
    else:
        assert yaml.safe_load(dump_config(job.stored_settings()))["task"] == task
