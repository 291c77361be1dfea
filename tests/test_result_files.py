"""How `s2l.compare` reads one result file: formats, picks, exclusions and normalisation."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import s2l
from s2l.comparison import result_files
from s2l.utils.errors import S2LError

CLEAN = "task,seed,score\nPong,0,-3.5\nPong,1,14.25\nMsPacman,0,1200.5\nMsPacman,1,2400\n"
# Random and human returns.
PONG = (-20.7, 14.6)
MS_PACMAN = (307.3, 6951.6)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compute_hns(returns, references):
    random, human = references
    return (np.array(returns) - random) / (human - random)


def add_column(content, header, values):
    cells = [header, *values]
    return "".join(f"{line},{cell}\n" for line, cell in zip(content.splitlines(), cells, strict=True))


def compare_file(content, picks="", **options):
    Path("a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return s2l.compare(f"a.csv{picks}", **options)


def get_fields(content, picks="", **options):
    return json.loads(compare_file(content, picks, **options).to_json())


def test_aggregates_match_numpy_and_scipy():
    scores = np.random.default_rng(0).lognormal(size=(7, 5))
    fields = get_fields(json.dumps({f"t{index}": row.tolist() for index, row in enumerate(scores)}))
    expected = [scores.mean(), np.median(scores.mean(1)), stats.trim_mean(scores.ravel(), 0.25)]
    assert [fields[name] for name in ("mean", "median", "iqm")] == pytest.approx(expected)
    assert fields["mean_interval"][0] < fields["mean"] < fields["mean_interval"][1]


@pytest.mark.parametrize(
    ("content", "picks"),
    [
        (CLEAN, ""),
        (CLEAN.replace(",", ";").replace(".", ","), ""),
        (CLEAN.replace(",", ";").replace("1200.5", "1,200.5"), ""),
        (CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200").replace("2400", "2.400"), ""),
        (CLEAN.replace("2400", "2\xa0400"), ""),
        (CLEAN.replace(",", "\t"), ""),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), ""),
        (CLEAN.upper(), ""),
        (CLEAN.replace("\n", "\n\n,,\n"), ""),
        ("Results, final\n\n" + CLEAN, ""),
        (CLEAN.replace("task,seed,score", "env_id, Run ,charts/episodic_return"), ""),
        (CLEAN.replace("score", "return (mean ± std)").replace("2400", "2400 ± 3"), ""),
        (CLEAN.replace("task,seed,score", "env,replica,value"), ":seed=replica"),
        (CLEAN.replace("Pong,0", "ALE/Pong-v5,0.0").replace("MsPacman", "atari_ms_pacman"), ""),
        (CLEAN.replace("1200.5", '"1,200.5"').replace("-3", "−3"), ""),
        (CLEAN + "Mean,,45%\nPong,std,3\n", ""),
        (add_column(CLEAN, "step", "9999") + "Pong,0,99,8\n", ""),
        (add_column(CLEAN, "step", "9999") + "Pong,0,nan,7\nPong,0,,8\n", ""),
        (add_column(CLEAN.replace("score", "score:b"), "reward", "1234"), ":SCORE:B"),
        (add_column(CLEAN, "algo", "xxxx") + "Pong,0,99,y\n", ":x"),
        (add_column(CLEAN, "lr", "1111") + "Pong,2,99,2\n", ":lr=1"),
        (
            add_column(add_column(CLEAN, "algo", "xxxx"), "lr", "1111") + "Pong,0,9,x,2\nPong,0,9,y,1\n",
            ":x:lr=1",
        ),
        (add_column(CLEAN.replace("score", "value"), "metric", ["eval/return"] * 4), ""),
        (add_column(CLEAN, "genre", ["sport", "sport", "maze", "maze"]), ""),
        (add_column(CLEAN, "wall time (s)", "1234"), ""),
        (add_column(CLEAN, "", "0123"), ""),
        (add_column(CLEAN, "host", "abab"), ":ignore=host"),
        (add_column(add_column(CLEAN, "Name", "abcd"), "exp_name", "xxxx"), ""),
        ('{"pong": [-3.5, 14.25], "MsPacmanNoFrameskip-v4": {"0": 1200.5, "seed_1": 2400}}', ""),
        ('{"Pong": {"x": [-3.5, 14.25], "y": [0]}, "MsPacman": {"x": [1200.5, 2400]}}', ":x"),
    ],
)
def test_equivalent_files_give_the_same_result(content, picks):
    fields = get_fields(content, picks)
    scores = np.r_[compute_hns([-3.5, 14.25], PONG), compute_hns([1200.5, 2400], MS_PACMAN)]
    assert (fields["unit"], fields["tasks"], fields["runs"]) == ("HNS", 2, 4)
    assert [fields["mean"], fields["iqm"]] == pytest.approx([scores.mean(), np.median(scores)])


@pytest.mark.parametrize(
    ("content", "picks", "message"),
    [
        (CLEAN + "pong,1,3\n", "", "line 6 is a duplicate of Pong seed 1"),
        ("game,score\nPong,1\nPong,2\n", "", "line 3 is a duplicate"),
        ("game,time,score\nPong,1,1\nPong,2,2\n", "", "differ in 'time'.*step=COLUMN"),
        ('{"Pong": [1], "Pong": [2]}', "", "duplicate of Pong"),
        ("Title\n\n" + CLEAN.replace("2400", "n/a"), "", r"'n/a' \(line 7, column 'score'\)"),
        ('task,score\nPong,"1,234"\n', "", "'1,234'.*thousands"),
        ("task;score\nAlien;1,750\nBoxing;12\n", "", "'1,750'.*thousands"),
        ("task;score\nx;1.750\ny;12\n", "", "'1.750'.*thousands"),
        ("task;score\nPong;1.25\nQbert;5,5\n", "", "'5,5'"),
        ('{"Pong": [true]}', "", "'True'"),
        ('{"Pong": [[1, 2]]}', "", "not a plain number"),
        ('{"Pong": {"avg": 18, "sd": 1}}', "", r"'key' \('avg', 'sd'\)"),
        ("task,score,return\nPong,1,2\n", "", "'score', 'return'"),
        ("task,game,score\nPong,Pong,2\n", "", "'task', 'game'.*task=COLUMN"),
        (",dqn,ppo\nPong,1,2\n", "", "'dqn', 'ppo'"),
        (",dqn,ppo\nPong,1,2\n", ":pppo", "Did you mean 'ppo'"),
        (",dqn,ppo\nPong,1,2\n", ":dqn:ppo", "Pick only one"),
        (",ppo,ppo\nPong,1,2\n", ":ppo", r"ppo \(column"),
        ("task,method,score\nPong,a,1\nQbert,b,2\n", "", r"'method' \('a', 'b'\)"),
        ("task,model,step,score\nx,a,10,1\nx,b,12,2\n", "", "'model'.*:model=a"),
        (add_column(CLEAN, "exp_name", "abab"), "", "'exp_name'"),
        (add_column(CLEAN, "Name", "abcd"), "", "'Name'"),
        (add_column(CLEAN, "lr", "1212"), "", r"'lr' \('1', '2'\)"),
        (add_column(CLEAN, "loss", ["mse", "huber"] * 2), "", "'loss'"),
        (add_column(add_column(CLEAN, "a", "xyxy"), "b", "xxyy"), ":x", "'a=x', 'b=x'"),
        ("task,metric,value\nx,return,4\nx,success,0\n", ":value", "'metric'"),
        (CLEAN + ",2,3\n", "", "line 6 has no task"),
        (CLEAN + "Pong,2,3,4\n", "", "line 6"),
        ("task,step,score\nx,nan,1\n", "", "line 2 has no finite step"),
        ("task,score\n", "", "no scores"),
        ("task,score\nmean,1\n", "", "no scores"),
        ("{}", "", "no scores"),
        ("", "", "no header"),
        ('{"Pong": [1', "", "truncated or malformed"),
        (CLEAN.encode("utf-16"), "", "UTF-8"),
    ],
)
def test_invalid_file_raises_error_with_cause(content, picks, message):
    with pytest.raises(S2LError, match=f"a.csv: .*{message}"):
        compare_file(content, picks)


def test_output_starts_with_every_column_and_row():
    content = (
        "Title\nenv,algo,seed,step,host,loss,return\n"
        "pong,x,0,5,h,3,14.6\npong,x,1,2,h,2,0\npong,x,2,5,h,1,NaN\npong,x,3,5,h,1\npong,y,0,5,h,1,0\n"
        "Sum,x,,,,,9\n"
    )
    assert str(compare_file(content, ":x")).splitlines()[:12] == [
        "A = a.csv:x",
        "  CSV, 6 rows below the header on line 2: "
        "task from 'env', seed from 'seed', step from 'step', score from 'return'.",
        "  Picked algo = 'x': 5 rows.",
        "  Ignored (constant): 'host'.",
        "  Ignored (another measurement): 'loss'.",
        "  Read pong as Pong.",
        "  The last step used is 5.",
        "  Left out (summary rows): Sum.",
        "  Left out (blank): Pong seed 3.",
        "  Left out (diverged: the last value is not finite): Pong seed 2.",
        "  Left out (incomplete): Pong seed 1 at step 2 of 5.",
        "Last HNS, with 95% intervals; 1 task, 1 run",
    ]


def test_column_that_varies_along_a_curve_is_a_measurement():
    content = "task,step,epsilon,score\nx,1,0.9,1\nx,2,0.5,2\nx,3,0.1,7\n"
    assert get_fields(content)["mean"] == 7


def test_game_titles_from_papers_are_recognised():
    result = compare_file("game,x\nMs. Pac-Man,1\nQ*bert,1\nMontezuma's Revenge,1\nH.E.R.O.,1\n", raw=True)
    assert list(result.tasks["task"]) == ["Hero", "MontezumaRevenge", "MsPacman", "Qbert"]


def test_wide_file_reads_means_and_lists_blanks():
    fields = get_fields(",x ({}),sd,y,sd\nPongNoFrameskip-v4,14.6 ± 2.0,1,1,1\nQbert-v5,,2,2,2\n", ":x ({})")
    assert (fields["mean"], fields["mean_interval"]) == (1, None)
    assert fields["notes"] == ["A: Left out (blank): Qbert run #1."]


@pytest.mark.parametrize("name", ["Avg.", "Sum", "maze total", "Median score", "mean_hns", "Total (all)"])
def test_summary_row_is_not_a_task(name):
    fields = get_fields(f"task,x\ntwo_sum,10\nmean-field,30\n{name},400\n")
    assert (fields["tasks"], fields["mean"]) == (2, 20)
    assert name in fields["notes"][0]


@pytest.mark.parametrize("names", [("Walker2d-v3", "Walker2d-v4"), ("ALE/Pong-v5", "PongNoFrameskip-v4")])
def test_versions_in_one_file_are_separate_tasks(names):
    result = compare_file(f"task,seed,score\n{names[0]},0,10\n{names[1]},1,20\n")
    assert tuple(result.tasks["task"]) == names


@pytest.mark.parametrize(
    "content", ["task,seed,score\nx,0,4\nx,1,nan\nx,2,-inf\n", '{"x": [4, NaN, Infinity]}']
)
def test_non_finite_runs_are_listed_as_diverged(content):
    fields = get_fields(content)
    assert (fields["runs"], fields["mean"]) == (1, 4)
    assert "diverged" in fields["notes"][0]


@pytest.mark.parametrize(
    "content",
    [
        "task,seed,td_error\nPong,0,14.6\n",
        "task,seed,q\nPong,0,14.6\n",
        "task,episode_length\nPong,14.6\n",
        "task,metric,value\nPong,loss,14.6\n",
        '{"Pong": {"loss": 14.6}}',
    ],
)
def test_other_quantities_are_normalised_only_on_request(content):
    fields = get_fields(content)
    assert (fields["unit"], fields["mean"]) == ("score", 14.6)
    assert "--normalise" in fields["notes"][0]
    assert get_fields(content, normalise=True)["mean"] == 1


@pytest.mark.parametrize(
    ("content", "raw_mean"),
    [
        ('{"Boxing": [1.5], "Alien": [0.25, 0.75]}', 1),
        ('{"Boxing": [150], "Alien": [25, 75]}', 100),
        ('{"Boxing": [1.5], "Pong": [0.5]}', 1),
        ("task,mean_hns\nPong,110\n", 110),
    ],
)
def test_normalised_scores_are_not_normalised_again(content, raw_mean):
    with pytest.raises(S2LError, match=r"normalised already\?.*--raw"):
        compare_file(content)
    assert get_fields(content, raw=True)["mean"] == raw_mean


def test_units_are_never_mixed():
    content = "task,score\nPong,14.6\nmine,100\n"
    assert (get_fields(content)["mean"], get_fields(content, raw=True)["mean"]) == (1, 57.3)
    assert get_fields(content)["notes"] == ["A: Left out (not Atari games; --raw keeps them): mine."]
    with pytest.raises(S2LError, match="contradict"):
        compare_file(content, raw=True, normalise=True)
    with pytest.raises(S2LError, match="needs Atari games"):
        compare_file("task,score\nmine,1\n", normalise=True)


def test_size_limits(monkeypatch):
    with pytest.raises(S2LError, match="over 10,000 tasks"):
        compare_file("task,score\n" + "".join(f"t{index},1\n" for index in range(10_001)))
    monkeypatch.setattr(result_files, "MAX_BYTES", 10)
    with pytest.raises(S2LError, match="MB"):
        compare_file(CLEAN)


def test_a_setting_named_like_a_measurement_is_not_pooled():
    content = "task,seed,noise_std,score\nx,0,0.1,1\nx,1,0.1,3\nx,2,0.5,10\nx,3,0.5,30\n"
    with pytest.raises(S2LError, match="rows differ in 'noise_std'"):
        compare_file(content)
    assert get_fields(content, ":noise_std=0.5")["mean"] == 20


def test_methods_inside_run_names_are_not_pooled_as_seeds():
    with pytest.raises(S2LError, match="'dqn_', 'ppo_'"):
        compare_file("task,run,score\nx,dqn_0,1\nx,dqn_1,3\nx,ppo_0,10\nx,ppo_1,30\n")
    assert get_fields("task,run,score\nx,sunny-wind-1,1\nx,calm-sea-2,3\n")["mean"] == 2
