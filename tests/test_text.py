"""Users' text stays text wherever it is printed, and a text that is passed on holds no path."""

import contextlib
import io
import json

import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.problems import IDENTITY, fit_losses, output_as_loss

NAME, SHOWN = "é猫\x1b[2J\n", r"é\u732b\x1b[2J\n"
OPTIONS = {"batch_size": 2, "epochs": 1, "metrics": {NAME: output_as_loss}}


def on_a_windows_terminal(show):
    """What `show` prints, and then its result, where the encoding is cp1252."""
    terminal = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    with contextlib.redirect_stdout(terminal):
        print(show())
    text = terminal.buffer.getvalue().decode("cp1252")
    assert "\x1b" not in text
    return text


def test_only_what_a_terminal_would_act_on_or_cannot_encode_is_spelled_out():
    assert pn.text.printable("猫\u3000é [red] \\") == "猫\u3000é [red] \\"
    assert pn.text.printable("\x9b2J\r\u202e\udcff") == r"\x9b2J\r\u202e\udcff"
    assert pn.text.printable("猫é", io.TextIOWrapper(io.BytesIO(), "ascii")) == r"\u732b\xe9"


def test_a_metrics_name_stays_text_in_the_progress():
    text = on_a_windows_terminal(lambda: fit_losses([1, 3], **OPTIONS, progress=True).reason)
    assert f"{SHOWN} 2.0000" in text


def test_names_and_values_stay_text_in_a_sweep_and_its_columns_line_up():
    data, grid = (np.float32([1, 3]), None), {"kind": [NAME]}
    text = on_a_windows_terminal(
        lambda: pn.sweep(
            *(IDENTITY, output_as_loss, lambda kind: optax.sgd(0.1), data),
            **OPTIONS | {"seeds": [0], "hyperparams": grid, "progress": True},
        )
    )
    header, row = text.splitlines()[-3:-1]
    assert f"member 1/1: kind {SHOWN}" in text
    assert (row.index(SHOWN), header.index(SHOWN)) == (0, row.rindex("2.000"))


def test_a_metrics_name_stays_text_in_a_comparison(tmp_path):
    fit_losses([1, 3], **OPTIONS, run_dir=tmp_path / "with")
    fit_losses([1, 3], batch_size=2, run_dir=tmp_path / "without")
    text = on_a_windows_terminal(lambda: pn.compare_runs(tmp_path / "with", tmp_path / "without"))
    assert f"metric {SHOWN}" in text


def test_a_layers_name_stays_text_in_a_summary_and_where_nan_begins():
    model, x = pn.Sequential([pn.Bias(name=NAME)]), np.ones((1, 1), np.float32)
    params = {NAME: {"bias": np.float32([np.nan])}}
    assert SHOWN in on_a_windows_terminal(lambda: pn.summary(model, x))
    assert SHOWN in on_a_windows_terminal(lambda: pn.first_nan(model, params, x))


def test_a_layers_name_stays_text_in_its_errors():
    model, x = pn.Sequential([pn.Bias(name=NAME)]), np.ones((1, 1), np.float32)
    with pytest.raises(ValueError, match=r"\\x1b\[2J\\n: .*nearest") as caught:
        model({NAME: {"bais": np.float32([0])}}, x)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("/home/ada/scans", ".../scans"),
        ("in /home/ada.", "in ~"),
        ("~ada/work/scans/", ".../scans/"),
        ("file:///home/ada/猫/犬", ".../犬"),
        ("/Users/Ada O'King/Drive - Lab (old)/a b.csv; 1/2 held", ".../a b.csv; 1/2 held"),
        ("in /srv/ada/scans (not raw/a)", "in .../scans (not raw/a)"),
        ("--xla_dump_to=/srv/ada/dump --more=a/b", "--xla_dump_to=.../dump --more=a/b"),
        ("from /srv/a to '/srv/b', /srv/c:/srv/d", "from .../a to '.../b', .../c:.../d"),
        (r"C:\Users\Ada King\scans and \\server\ada\more", ".../scans and .../more"),
        (json.dumps(["/srv/a", "x\n/srv/b", r"D:\ada\c"]), r'[".../a", "x\n.../b", ".../c"]'),
    ],
)
def test_an_absolute_path_is_cut_to_its_last_name(text, shared):
    assert pn.text.without_absolute_paths(text) == shared
    assert pn.text.without_absolute_paths(shared) == shared


def test_relative_paths_addresses_and_other_slashes_stay():
    text = "data/a ./b ../c/d ~/e/f https://example.org/g/h tfds:mnist/3 a / b +/- 1/2 </td> 5%/s"
    assert pn.text.without_absolute_paths(text) == text


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("s3://ada:hush@bucket/x", "s3://***@bucket/x"),
        ("from 's3://ada:hu/sh+@x@bucket' on", "from 's3://***@bucket' on"),
        ("/srv/s3:/ada:hush@bucket/x", "/srv/s3:/***@bucket/x"),
        ("redis://:hush@host:6379/0", "redis://***@host:6379/0"),
        ("git+https://hush@example.org/a.git", "git+https://***@example.org/a.git"),
        ("ada:hush@db.example.org/scans", "***@db.example.org/scans"),
        ("https://h/a?v=2&X-Amz-Signature=hush&b=1", "https://h/a?v=2&X-Amz-Signature=***&b=1"),
        ("https://h/a?sig=hu%2Fsh#access_token=hush", "https://h/a?sig=***"),
        ("https://h/a?key=hush&AWSAccessKeyId=hush", "https://h/a?key=***&AWSAccessKeyId=***"),
        ("HF_TOKEN=hush run --api-key hush --a 1", "HF_TOKEN=*** run --api-key *** --a 1"),
        ("--password='hu sh' --token --seed 1", "--password=*** --token --seed 1"),
        ('{"a": 1, "apiKey": "hu\\"sh"}', '{"a": 1, "apiKey": ***}'),
        ("Authorization: Bearer hush", "Authorization: ***"),
        ("Server=db;Pwd=hush", "Server=db;Pwd=***"),
    ],
)
def test_a_secret_in_a_text_is_hidden(text, shared):
    assert pn.text.without_secrets(text) == shared


def test_addresses_and_prose_with_no_secret_stay():
    text = (
        "https://example.org:8080/@ada/x@2.png?page=2&to=a@b.org hf://datasets/a/b@main a@b.org "
        "val:map@0.5 "
        "top:recall@5 python:3@sha256:ab max_tokens=5 --tokenizer gpt2 per token: 3.25, token=None"
    )
    assert pn.text.without_secrets(text) == text


def test_a_value_is_hidden_by_its_name_at_any_depth():
    names = (
        "api_key apiKey APIKEY X-Api-Key OPENAI_API_KEY api_key_2 token hf_token hub.token "
        "accessToken auth_token_prod password PGPASSWORD db_pass passphrase secret client_secret "
        "aws_secret_access_key private_key credentials.user Authorization wandb_key"
    )
    for name in names.split():
        notes = {"a": [{name: "hush"}], name: {"old": [1234, "hush"], "on": True, "no": None}}
        assert pn.text.without_secrets(notes) == {
            "a": [{name: "***"}],
            name: {"old": ["***", "***"], "on": True, "no": None},
        }
    assert pn.text.without_secrets(["--token", "hush", "a"]) == ["--token", "***", "a"]
    assert pn.text.without_secrets({"ftp://a:hush@h": 1}) == {"ftp://***@h": 1}


def test_names_that_only_resemble_a_secrets_hide_nothing():
    names = (
        "max_tokens tokens tokenizer hf_tokenizer token_dropout token_type_ids pad_token eos_token "
        "eos_token_id seconds_per_token key sort_key num_key_value_heads keyword author secretary "
        "password_length api_key_env forward_pass signature d_token register_token"
    )
    notes = dict.fromkeys(names.split(), "plain") | {"token": 0.5, "classes": ["token", "b"]}
    assert pn.text.without_secrets(notes) == notes
