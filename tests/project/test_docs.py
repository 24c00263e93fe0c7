"""The docs' code runs, and what they show and say of names is so."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

import lightning_fk as fk
from lightning_fk._output.findings import KINDS
from scripts import pages
from scripts.pages import DOCS, README, ROOT, blocks, read
from tests.support.manual import WITH_CODE, as_git_url, as_wheel, installed
from tests.support.models import PROBE, TRAIN, VAL, Net, fit, loader, read_events
from tests.support.processes import run_python

TUTORIAL, CONCEPTS = DOCS / "tutorial.md", DOCS / "concepts.md"
CHANGELOG = ROOT / "CHANGELOG.md"
PAGES = [*pages.PAGES, CHANGELOG]
PROJECT = read(ROOT / "pyproject.toml")


def name_of(page):
    return str(page.relative_to(ROOT))


def section(page, heading):
    return read(DOCS / page).split(f"\n## {heading}\n")[1].split("\n## ")[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in (*WITH_CODE, CHANGELOG) if page not in (README, TUTORIAL, CONCEPTS)],
    ids=name_of,
)
def test_the_code_runs(page):
    loaders = {"train_loader": TRAIN, "val_loader": VAL, "probe_loader": PROBE}
    given = {"model": Net(), **{name: loader(rows) for name, rows in loaders.items()}}
    assert pages.run(page, **({} if page.name == "huggingface.md" else given))["fk"] is fk


@pytest.mark.slow
@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_the_installed_package_runs_the_readmes_example_outside_the_checkout(package, tmp_path):
    site, empty = installed(package, tmp_path), tmp_path / "empty"
    assert (site / f"lightning_fk-{fk.__version__}.dist-info").is_dir()

    empty.mkdir()
    script = "\n".join([blocks(README)[-1], "print(fk.__file__)"])
    output = run_python("-c", script, cwd=empty, environments=[{"PYTHONPATH": str(site)}])
    assert str(site / "lightning_fk") in output
    (shown,) = blocks(README, "text")
    assert " ".join(shown.split()) in " ".join(output.split())
    assert (empty / "overview.png").read_bytes().startswith(b"\x89PNG")


def wording(text):
    """Without the numbers and the breaks of lines, which differ from one machine to the next."""
    return " ".join(re.sub(r"(?<![\w.])\d[\d.,e+-]*(?<![.,])", "0", text).split())


def mended_readme():
    return blocks(README)[-1].replace(".detach()", "")


@pytest.mark.slow
def test_the_readmes_first_screen_logs_what_it_names_and_its_penalty_spreads_the_features():
    tags, ranks = re.findall(r"`(fk_probe/\w+)`", read(README)), []
    watching, shaping, _ = blocks(README)
    untrained = mended_readme().partition("monitor = ")[0]
    for script in (watching, watching + shaping):
        exec(untrained + script, variables := {})
        trainer = variables["trainer"]
        trainer.fit_loop.max_epochs = 10
        trainer.fit(*(variables[name] for name in ("model", "train_loader", "val_loader")))
        events = read_events(trainer.log_dir)
        assert tags
        assert set(tags) <= {*events["scalars"], *events["histograms"]}
        ranks.append(trainer.callback_metrics["fk_probe/rankme"])
    assert ranks[0] < ranks[1]


@pytest.mark.slow
def test_the_readmes_example_has_no_finding_without_its_bug(information):
    exec(mended_readme(), {})
    assert "Findings: none." in information[-1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:lightning_fk. About .* of the rows")
def test_the_cause_and_symptom_that_are_shown_are_those_of_too_high_a_rate(information):
    with pytest.warns(UserWarning, match="exploding at"):
        exec(mended_readme().replace("lr=3e-3", "lr=1"), {})
    (shown,) = blocks(DOCS / "findings.md", "text")
    assert wording(shown) in wording(information[-1])


def test_every_kind_of_finding_is_listed():
    table = section("findings.md", "The kinds")
    assert tuple(re.findall(r"^\| \[?`(\w+)`", table, re.MULTILINE)) == KINDS


@pytest.mark.slow
def test_the_tutorial_shows_a_collapse_and_its_cure(capsys, information):
    with pytest.warns(UserWarning, match="collapse at 'projector'") as caught:
        variables = pages.run(TUTORIAL)

    printed = "\n".join([*information, capsys.readouterr().out])
    for shown in blocks(TUTORIAL, "text"):
        assert all(wording(part) in wording(printed) for part in shown.split("  ...\n"))
    assert "Findings: none." in information[-1]
    (advice,) = re.findall(r"add (fk\..*)\.$", "\n".join(str(x.message) for x in caught), re.M)
    assert advice.replace("'", '"') in read(TUTORIAL)

    plain, cured = (variables[run] for run in ("plain", "cured"))
    _, without = plain.curve("probe", "linear_probe_accuracy")
    _, with_cure = cured.curve("probe", "linear_probe_accuracy")
    assert without[-1] < 0.5 < without[0] < with_cure[-1]
    assert plain.curve("probe", "rankme")[1][-1] < 4 < 16 < cured.curve("probe", "rankme")[1][-1]
    assert {path.name for path in Path().glob("*.png")} == {"plain.png", "comparison.png"}


def test_the_ranks_in_concepts_are_those_that_it_prints(capsys):
    pages.run(CONCEPTS)
    printed, shown = (
        [int(number) for number in re.findall(r"\d+", text)]
        for text in (capsys.readouterr().out, *blocks(CONCEPTS, "text"))
    )
    assert shown
    assert printed == pytest.approx(shown, rel=0.01)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_code_escapes_these_tests(page):
    """Code could hide in a fence of another kind, in one for output, or by being indented."""
    fenced = [block for kind in ("python", "sh", "text") for block in blocks(page, kind)]
    assert len(re.findall("```|~~~", read(page))) == 2 * len(fenced)
    prose = re.sub(r"```(python|sh)\n.*?```", "", read(page), flags=re.DOTALL)
    assert not re.findall(r"^ *(?:import \w+|from \S+ import |\w+ = (?:fk|pl)\.).*", prose, re.M)


@pytest.mark.parametrize(
    "line", [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
)
def test_a_shell_command_names_what_exists(line):
    """To run these would build environments, serve for ever, or start these tests again."""
    match shlex.split(line, comments=True):
        case ["make", *arguments]:
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
        case ["pip", "install", package]:
            extra = package.removeprefix(".[").removesuffix("]")
            assert f"\n{extra} = [" in PROJECT
        case ["pip", "install", "git+URL", plotting]:
            assert f'\nplot = ["{plotting}>=' in PROJECT
        case ["tensorboard", "--logdir", folder]:
            assert f'TensorBoardLogger("{folder}"' in read(TUTORIAL)
        case _:
            pytest.fail("No test checks this command.")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_files_that_a_page_names_exist(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", read(page))
    files = re.findall(r"`((?:examples|tests|scripts|docs)/[\w/.*-]*[\w])", read(page))
    assert not [link for link in links if not (page.parent / link).exists()]
    assert not [pattern for pattern in files if not any(ROOT.glob(pattern))]


@pytest.mark.parametrize("page", [README, CHANGELOG], ids=name_of)
def test_the_anchors_that_make_docs_does_not_see_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#([^)]+)\)", read(page)):
        headings = re.findall(r"^#+ (.*)$", read(ROOT / target).lower(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_every_logged_name_is_explained():
    monitor = fk.FeatureKernelMonitor(
        probe=loader(PROBE), metrics=["all", "knn_accuracy"], drift=True, num_eigenvalues=2
    )
    logged = {key.split("/")[-1] for key in fit(Net(), monitor).callback_metrics}
    first_cells = re.findall(r"^\| (`.*?) \|", read(DOCS / "curves.md"), re.MULTILINE)
    explained = set(re.findall(r"`(?!fk_)(\w+)`", " ".join(first_cells)))
    on_request = {"lidar", "class_table", "dormant_units"}
    of_floats = {"linear_probe_r2", "linear_probe_average_precision"}
    assert explained == logged | on_request | of_floats | {"spectrum"}


def test_every_penalty_is_listed():
    table = section("shaping.md", "The penalties")
    rows = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)
    assert {*rows, "second_moment"} == set(fk.penalties.__all__)


def test_the_oldest_environment_has_the_oldest_versions_that_users_may_install():
    for_users = PROJECT[PROJECT.index("\ndependencies = ") : PROJECT.index("\ntest = ")]
    pins = set(re.findall(r"^(\S+)==(\S+)$", read(ROOT / "constraints-oldest.txt"), re.MULTILINE))
    required, allowed = (
        set(re.findall(r'"([\w-]+)>=([\d.]+)', text)) for text in (for_users, PROJECT)
    )
    assert required
    assert required <= pins <= allowed
