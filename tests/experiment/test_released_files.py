"""No file that a private run releases tells of one client's data."""

import dataclasses
import json
import shutil

import numpy as np
import pandas as pd
import pytest

from normfed import data, experiment
from normfed.config.choices import with_changes
from normfed.config.rules import Rules
from normfed.errors import InputError
from normfed.experiment import algorithm, preprocessing
from normfed.federated import accounting
from normfed.federated.parallel.schedule import sample_poisson_cohort
from tests.experiment import tiny

CLIENTS, ROUNDS, COHORT = 8, 2, 3
PRIVATE = {
    "rounds": ROUNDS,
    "model.name": f"{tiny.__name__}:Tiny",
    "server.clients_per_round": COHORT,
    "privacy.clip_norm": 0.5,
    "privacy.noise_multiplier": 0.1,
    "diagnostics.every": 0,
}
RELEASED = "model.msgpack", "averaged.msgpack", "preprocessing.json"
SAMPLED = {int(i) for r in range(ROUNDS + 1) for i in sample_poisson_cohort(0, r, CLIENTS, COHORT)}
ABSENT = max(set(range(CLIENTS)) - SAMPLED)  # It never trains, so it must leave no trace at all.
OWNER = np.arange(160) // 20


def table(path, seed, changed=None):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"site": OWNER, "age": rng.normal(60, 9, 160).round(1)})
    rows["ward"], rows["y"] = rng.choice(["east", "west"], 160), rng.choice(["ill", "well"], 160)
    if changed is not None:
        rows.loc[changed == OWNER, ["age", "ward"]] = 1e4, "secret"
        rows.loc[20 * changed + 3, ["age", "y"]] = np.nan, "rare"
    rows.to_csv(name := f"{path}.csv", index=False)
    return {"data.name": name, "data.target": "y", "data.client_feature": "site"}


def text(path, seed, changed=None):
    rng = np.random.default_rng(seed)
    lines = ["".join(rng.choice([*"abcde"], 9)) + "e§"[int(who == changed)] for who in OWNER]
    pd.DataFrame({"who": OWNER, "line": lines}).to_csv(name := f"{path}.csv", index=False)
    fields = {"data.name": name, "data.target": "line", "data.client_feature": "who"}
    return fields | {"task.kind": "next_token", "model.name": "transformer"}


def archive(path, x, y):
    np.savez(name := f"{path}.npz", x_train=x, y_train=y, client_train=OWNER)
    return {"data.name": name}


def regression(path, seed, changed=None):
    rng, scale = np.random.default_rng(seed), np.where(changed == OWNER, 1e3, 1)
    x = 1.75e9 + rng.normal(size=(160, 3)) * scale[:, None]
    return archive(path, x, rng.normal(50, 5, 160) * scale)


def images(path, seed, changed=None):
    x = np.random.default_rng(seed).integers(0, 256, (160, 4, 4, 1), np.uint8)
    x[changed == OWNER] = 255
    return archive(path, x, np.where(changed == OWNER, 0, np.arange(160) % 3))


def dim_images(path, seed, changed=None):
    x = np.random.default_rng(seed).integers(0, 16, (160, 4, 4, 1), np.uint8)
    x[changed == OWNER] *= 3
    return archive(path, x, np.arange(160) % 3)


def float_images(path, seed, changed=None):
    x = np.random.default_rng(seed).normal(500, 90, (160, 4, 4, 1))
    return archive(path, x * np.where(changed == OWNER, 9, 1)[:, None, None, None], OWNER % 2)


def named_classes(path, seed, changed=None):
    x = np.random.default_rng(seed).integers(0, 256, (160, 4, 4, 1), np.uint8)
    return archive(path, x, np.where(changed == OWNER, ["ill", "rare"] * 80, ["ill", "well"] * 80))


def config(fields):
    return with_changes(experiment.default_config(), PRIVATE | fields)


def fitted(fields, **given):
    """The content of preprocessing.json, and the shapes of the model."""
    programs = tiny.set_up(config(fields), **given).programs
    shapes = {key: value.shape for key, value in programs.federation.model.shapes.items()}
    return json.dumps(preprocessing.to_json(programs.preprocessing)), shapes


def public(write, folder, seed=1):
    return {"privacy.public_data": write(folder / f"public{seed}", seed)["data.name"]}


FITTED = [
    (table, "the columns"),
    (text, "the vocabulary"),
    (regression, "the offsets and the scaling and the scale of the targets"),
    (dim_images, "the scaling"),
    (float_images, "the scaling"),
    (named_classes, "the classes"),
]


@pytest.mark.parametrize(("write", "what"), FITTED)
def test_what_is_fitted_needs_public_data(tmp_path, write, what):
    with pytest.raises(InputError, match=f"{what} .*privacy.public_data"):
        experiment.run(config(write(tmp_path / "a", 0)), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("write", [write for write, _ in FITTED])
@pytest.mark.slow
def test_public_data_alone_decides_the_preprocessing(tmp_path, write):
    one, other = write(tmp_path / "a", 0), write(tmp_path / "b", 0, changed=2)
    fields = public(write, tmp_path)
    assert fitted(one | fields) == fitted(other | fields)
    # Clipping alone is no privacy, and there the change shows.
    clipped = {"privacy.noise_multiplier": 0.0}
    assert fitted(one | clipped) != fitted(other | clipped)


def test_the_scaling_and_the_targets_scale_are_the_public_examples(tmp_path):
    fields = regression(tmp_path / "a", 0) | public(regression, tmp_path)
    setup, theirs = tiny.set_up(config(fields)), np.load(fields["privacy.public_data"])
    found = setup.programs.preprocessing
    mean = found.form.encoding["offset"] + found.scaling.offset.astype(float)
    np.testing.assert_allclose(mean - 1.75e9, (theirs["x_train"] - 1.75e9).mean(0), atol=1e-5)
    np.testing.assert_allclose(1 / found.scaling.factor, theirs["x_train"].std(0), rtol=1e-5)
    y = theirs["y_train"]
    np.testing.assert_allclose(setup.data.task.predict(np.ones(1)), [[y.mean() + y.std()]], 1e-6)


@pytest.mark.parametrize("write", [regression, named_classes, table])
def test_a_data_set_from_python_is_held_to_the_same(tmp_path, write):
    def given(fields):
        if write is table:
            return data.load(fields["data.name"], target="y", client_feature="site")
        return data.from_arrays(**np.load(fields["data.name"]))

    one, other = write(tmp_path / "a", 0), write(tmp_path / "b", 0, changed=2)
    with pytest.raises(InputError, match=r"privacy\.public_data"):
        fitted({}, dataset=given(one))
    fields = public(write, tmp_path)
    assert fitted(fields, dataset=given(other)) == fitted(one | fields)


def test_a_data_set_built_by_hand_keeps_its_classes_and_takes_the_public_scaling(tmp_path):
    train, test, _ = data.load(float_images(tmp_path / "a", 0, changed=2)["data.name"])
    fields = public(float_images, tmp_path)
    content = json.loads(fitted(fields, dataset=data.Dataset(train, test, ("no", "yes")))[0])
    assert content["form"]["class_names"] == ["no", "yes"]
    mean = np.load(fields["privacy.public_data"])["x_train"].mean()
    np.testing.assert_allclose(content["scaling"][0], [mean], 1e-6)


def test_pixels_and_numbered_classes_need_no_public_data_unless_one_client_has_a_class(tmp_path):
    assert fitted(images(tmp_path / "a", 0)) == fitted(images(tmp_path / "b", 0, changed=2))
    arrays = dict(np.load(tmp_path / "a.npz"))
    arrays["y_train"][OWNER == 2] = 3
    with pytest.raises(InputError, match=r"the classes .*privacy\.public_data"):
        fitted({}, dataset=data.from_arrays(**arrays))


@pytest.mark.parametrize("write", [table, regression])
def test_the_training_data_is_not_public(tmp_path, write):
    fields = write(tmp_path / "a", 0)
    name = fields["data.name"]
    copy, shuffled = shutil.copy(name, tmp_path / f"b{name[-4:]}"), tmp_path / f"c{name[-4:]}"
    if write is table:
        pd.read_csv(name)[::-1].to_csv(shuffled, index=False)
    else:
        np.savez(shuffled, **{key: array[::-1] for key, array in np.load(name).items()})
        with pytest.raises(InputError, match="is the training data itself"):
            fitted({"privacy.public_data": name}, dataset=data.from_arrays(**np.load(name)))
    for other in name, copy, shuffled:
        with pytest.raises(InputError, match="is the training data itself"):
            fitted(fields | {"privacy.public_data": str(other)})


@pytest.mark.parametrize(
    ("write", "other", "cause"),
    [
        (images, float_images, "float32 examples .* the clients have uint8"),
        (images, table, "It is a table"),
        (table, images, "must be a table"),
        (images, lambda path, seed: {"data.name": f"{path}.npz"}, "No such file"),
    ],
)
def test_public_data_of_another_kind_is_refused(tmp_path, write, other, cause):
    with pytest.raises(InputError, match=rf"privacy\.public_data.*{cause}"):
        fitted(write(tmp_path / "a", 0) | public(other, tmp_path))


def test_a_large_delta_is_refused_unless_a_stored_run_has_it(tmp_path):
    fields = images(tmp_path / "a", 0)
    with pytest.raises(InputError, match=r"privacy\.delta=0.125 .* 8 clients"):
        fitted(fields | {"privacy.delta": 1 / CLIENTS})
    setup = tiny.set_up(config(fields | {"privacy.delta": 0.12}))
    stored = dataclasses.replace(setup.settings, stored=frozenset(setup.settings))
    algorithm.check_privacy(stored | {"privacy.delta": 0.5}, setup.data)


@pytest.mark.parametrize("tight", [True, False])
@pytest.mark.slow
def test_the_rules_choose_the_accountant(tight):
    settings = tiny.settings(tiny.config({"privacy.clip_norm": 1.0, "privacy.epsilon": 2.0}))
    settings = dataclasses.replace(settings, rules=Rules(tight_accounting=tight))
    spent = algorithm.privacy_spent(settings, 6, 4)
    assert spent["privacy/noise_multiplier"] == accounting.noise_multiplier(2, 0.5, 4, 1e-5, tight)
    assert 1.99 < spent["privacy/epsilon"] <= 2


def run(fields, folder):
    return experiment.run(config(fields), folder, report=False)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("write", "fields"),
    [
        (table, {"statistics.policy": "fedbn"}),
        slow(text, {"data.sequence_length": 8}),
        slow(regression, {"statistics.policy": "local"}),
        slow(images, {"model.private": "head"}),
        slow(named_classes, {}),
    ],
)
@pytest.mark.slow
def test_a_client_that_is_never_sampled_leaves_no_trace(tmp_path, write, fields):
    fields = fields | {"server.average_decay": 0.5}
    fields |= {} if write is images else public(write, tmp_path)
    for name, changed in {"a": None, "b": ABSENT}.items():
        run(write(tmp_path / name, 0, changed) | fields, tmp_path / name)
    assert tiny.rows(tmp_path / "a") != tiny.rows(tmp_path / "b")  # the simulator's view
    for file in RELEASED:
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [{"statistics.policy": "local"}, {"statistics.policy": "fedbn"}, {"model.private": "head"}],
)
def test_what_a_sampled_client_keeps_is_in_no_released_file(tmp_path, fields):
    everybody = {"server.clients_per_round": 0, "server.average_decay": 0.5}
    one, other = (
        run(images(tmp_path / name, 0, changed) | fields | everybody, tmp_path / name)
        for name, changed in {"a": None, "b": 2}.items()
    )
    for collection, layers in one.client_variables[2].items():
        for layer, own in layers.items():
            for name, value in own.items():
                assert (value != other.client_variables[2][collection][layer][name]).any()
                for kind in "variables", "averaged_variables":
                    a, b = (getattr(each, kind)[collection][layer][name] for each in (one, other))
                    np.testing.assert_array_equal(a, b)


@pytest.mark.slow
def test_a_resume_notices_other_public_data_and_a_run_fitted_to_its_clients_stops(tmp_path):
    fields, folder = regression(tmp_path / "a", 0), tmp_path / "run"
    run(fields | public(regression, tmp_path) | {"rounds": 0}, folder)
    with pytest.raises(InputError, match=r"different content in .*privacy\.public_data"):
        run(fields | public(regression, tmp_path, seed=2), folder)

    folder = tmp_path / "fitted"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(algorithm, "check_release", lambda *_: None)
        before = run(fields, folder)
    files, x = tiny.files(folder), np.load(fields["data.name"])["x_train"]
    np.testing.assert_array_equal(run(fields, folder).predict(x), before.predict(x))
    with pytest.raises(InputError, match=r"not trained further.*privacy\.public_data"):
        run(fields | {"rounds": 3}, folder)
    assert tiny.files(folder) == files


def test_a_data_set_from_python_is_read_for_the_task_and_the_rules(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(160, 3)), np.arange(160) % 4
    dataset, fields = data.from_arrays(x, y), {"task.kind": "regression", "partition.kind": "iid"}
    setup = tiny.set_up(tiny.config(fields), dataset=dataset)
    assert setup.data.train.y.dtype == np.float32
    rules = Rules(judge_arrays=False)
    settings = dataclasses.replace(tiny.settings(tiny.config(), dataset=dataset), rules=rules)
    assert experiment.data.given(settings, dataset).inputs == "pixels"
