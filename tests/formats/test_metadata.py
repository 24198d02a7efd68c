"""What a checkpoint says besides its weights reaches the file, or the user is told."""

import json

import gguf
import pytest
import torch
from support.bases import save_base
from support.families import save_family
from support.tiny import CHAT_TEMPLATE, edit_json, save_model

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.formats.header import read_header
from lookatmyquant.formats.native.read import contents

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model", **SMALL)


def metadata(model, **options):
    lookatmyquant.convert(model, path := model.parent / "a.gguf", **options)
    return read_header(path).metadata


def test_a_template_that_only_the_processor_has_reaches_both_kinds_of_file(model):
    (model / "chat_template.json").write_text(json.dumps({"chat_template": "P"}))
    assert metadata(model)["tokenizer.chat_template"] == CHAT_TEMPLATE
    edit_json(model / "tokenizer_config.json", chat_template=None)
    assert metadata(model)["tokenizer.chat_template"] == "P"
    lookatmyquant.run(model, path := model.parent / "a.lamq", program="rtn")
    with contents(path) as weights:
        assert weights.source.tokenizer.chat_template == "P"


def test_a_template_that_cannot_be_stored_is_refused(model):
    edit_json(model / "tokenizer_config.json", chat_template=7)
    with pytest.raises(InputError, match="is not text"):
        metadata(model)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates" / f"{'long' * 20}.jinja").write_text("R")
    with pytest.raises(InputError, match=r"cannot hold .*longlong"):
        lookatmyquant.compile(model, model.parent / "a.lamq", bpw=8, calibration="none")


def test_llama_cpp_samples_as_the_generation_config_says(model, llama_cpp):
    edit_json(model / "generation_config.json", do_sample=True, temperature=0.625, top_k=23, top_p=1, min_p=None)
    path = lookatmyquant.convert(model, model.parent / "a.gguf").path
    log = llama_cpp("llama-completion", "-m", path, "-p", "a", "-n", 1, "-t", 1, "-no-cnv")
    assert all(text in log for text in ("top_k = 23", "top_p = 1.000", "temp = 0.625"))


def test_a_fourth_stop_token_is_named(model, said):
    edit_json(model / "generation_config.json", eos_token_id=[2, 1, 3])
    metadata(model)
    assert "stop tokens" not in said()
    edit_json(model / "generation_config.json", eos_token_id=[2, 1, 3, 0])
    metadata(model)
    assert "may not stop at '<|endoftext|>'" in said()


def test_a_float_for_yarns_context_is_stored_as_llama_cpp_reads_it(model, llama_cpp):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2, "original_max_position_embeddings": 1024.0}
    edit_json(model / "config.json", rope_parameters=rope)
    path = lookatmyquant.convert(model, model.parent / "a.gguf").path
    log = llama_cpp("llama-completion", "-m", path, "-p", "a", "-n", 1, "-t", 1, "-no-cnv", "-v")
    assert "n_ctx_orig_yarn = 1024" in " ".join(log.split())


def test_a_stale_base_is_corrected_or_pointed_out_and_keys_about_its_own_tensors_go(tmp_path, said):
    def more(writer):
        writer.add_chat_template(CHAT_TEMPLATE)
        writer.add_string("quantize.imatrix.file", "theirs.dat")
        writer.add_string(gguf.Keys.General.UUID, "theirs")

    base = save_base(model := save_family(tmp_path / "model", "granite", **SMALL), tmp_path / "base.gguf", more=more)
    assert not any(str(value).startswith("theirs") for value in metadata(model, base=base).values())
    assert "base differs" not in said()
    edit_json(model / "tokenizer_config.json", chat_template="corrected", eos_token="<|endoftext|>")
    found = metadata(model, base=base)
    assert (found["tokenizer.chat_template"], found["tokenizer.ggml.eot_token_id"]) == ("corrected", 0)
    assert "base differs" not in said()
    llama3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    for rope in {"rope_type": "linear"}, {"rope_type": "llama3"} | llama3:
        edit_json(model / "config.json", rope_scaling=rope | {"factor": 2.0})
        metadata(model, base=base)
        assert "in its rope" in said()


def test_a_tensor_of_four_dimensions_in_a_base_is_copied(tmp_path):
    model, values = save_family(tmp_path / "model", "granite", **SMALL), torch.randn(2, 3, 32, 64).half().float()
    base = save_base(model, tmp_path / "base.gguf", edit=lambda tensors: tensors.update({"patch.weight": values}))
    lookatmyquant.compile(model, path := tmp_path / "a.gguf", base=base, bpw=16, calibration="none")
    [found] = (tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == "patch.weight")
    assert torch.equal(torch.tensor(found.data).float(), values)


def test_adding_rope_scaling_to_a_config_keeps_its_theta(model):
    own, added = {"rope_type": "default", "rope_theta": 1e6}, {"type": "linear", "factor": 4.0}
    edit_json(model / "config.json", rope_parameters=own, rope_scaling=added)
    found = metadata(model)
    assert (found["llama.rope.freq_base"], found["llama.rope.scaling.factor"]) == (1e6, 4)


def test_the_name_of_a_part_is_no_output(model):
    with pytest.raises(InputError, match=r"Give a\.gguf"):
        lookatmyquant.convert(model, model.parent / "a-00001-of-00002.gguf")
