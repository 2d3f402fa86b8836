"""torch's private names are used in one package, and when a release renames one, training goes on with a notice.

A rename is played by changing the name in our own source, since torch itself needs it to stay as it is.
"""

import ast
import os
import re
from pathlib import Path

import pytest
from helpers.kept import REFERENCE, Kept, training
from helpers.kernels import Kernel
from helpers.places import Place

import spark_torch_magic
from spark_torch_magic.runtime.torch_internals import features

pytestmark = pytest.mark.slow

SOURCE = Path(spark_torch_magic.__file__).parent
INTERNALS = Path(features.__file__).parent
# The private names of other libraries, in files that also deal with torch.
NOT_TORCHS = {
    "Python": "_Environ _abc_impl _config _current_frames _default_context _exit _fields _frozen_importlib "
    "_frozen_importlib_external _getframe _inst _io _levelToName _registry _replace _run_exitfuncs _shutdown "
    "_asdict _urandom _warnings_showwarning",
    "numpy, pandas, scikit-learn": "_rand _global_config _registered_options",
    "Accelerate, Transformers": "_drop_last _is_accelerate_prepared _original_forward _prepare_backend _setup_devices",
    "Transformers' Trainer": "_finalize_training _init_training_state _save_checkpoint",
    "cloudpickle": "_DYNAMIC_CLASS_TRACKER_BY_ID",
    "datasets": "_fingerprint",
    "DeepSpeed": "_external_params _original_parameters",
    "ipykernel": "_input_request",
    "Lightning": "_FabricModule _LoggerConnector _accelerator _experiment _experiment_name _is_alone_in_job "
    "_original_module _run_id _run_name _start_method _FitLoop _load_combined_loader_states",
    "MLflow, W&B": "_active_run_stack _artifact_repository_registry _tracking_store_registry _is_tmp",
    "PySpark": "_dummy _resetUid _sparkSession",
    "ours, in checkpoints and batches": "_stm_sharding _valid",
    "ours, in trackers' stand-ins": "_prefix _read_in_task _written_in_task",
    "only the end of a name": "_epoch _hooks _step",
}
# The names that `features` does not list, by what happens without them.
NOT_PROBED = {
    "another way does the same": "_internal _is_zerotensor _untyped_storage _cuda_hasPrimaryContext",
    "only older versions have it": "_fsdp_param_group _mesh_resources",
    "an error says so": "_ProcessGroupWrapper _group_start _iterator _per_optimizer_states _shard "
    "_torchdynamo_orig_backend _torchdynamo_orig_callable",
    "a notice says so, or is less exact": "_StorageInfo _comm_hooks _dynamo _growth_tracker _buffers _u _v",
    "a module is imported later": "_cupti_monitor",
    "a harmless mark stays on a model": "_distribute_module_applied _fsdp_use_orig_params _is_fsdp_managed_module",
}
# Makes every process that is forked, and the kernel when it calls `rename`, use the name in the file `renamed`.
SITECUSTOMIZE = """
import os, re, sys
from pathlib import Path

def rename():
    name = Path(__file__).with_name("renamed").read_text()
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("spark_torch_magic.runtime.torch_internals."):
            source = Path(module.__file__).read_text()
            source = re.sub(rf"\\b{name}\\b", f"{name}_renamed", source) if name else source
            exec(compile(source, module.__file__, "exec"), vars(module))

os.register_at_fork(after_in_child=rename)
"""
PLAIN_TRAINING = """%%torch_distribute --job job --out model --checkpoint-dir {folder} --profile
{training}
for _ in torch.utils.data.DataLoader(sent + rank):
    step()
dist.all_reduce(torch.ones(1), async_op=True)
save_checkpoint(model.state_dict())
assert rank or load_checkpoint().keys() == model.state_dict().keys()
"""


def with_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def words(table):
    return set(" ".join(table.values()).split())


def private_names(path):
    """The attributes, keywords, imports and strings in a file that could be somebody's private names."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Attribute(value=ast.Name("self")):
                pass
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) if re.match(r"_[^_]", name):
                found.add(name)
            case ast.Constant(str(text)) | ast.alias(text) if re.fullmatch(r"_[A-Za-z]\w*|torch\.[\w.]+", text):
                found.update(re.findall(r"\b_[A-Za-z]\w*", text))
            case ast.ImportFrom(module=str(text)) if text.startswith("torch"):
                found.update(re.findall(r"\b_[A-Za-z]\w*", text))
    return found


def names_defined_in(paths):
    text = "\n".join(path.read_text() for path in paths)
    return set(re.findall(r"(?:\bdef |\bclass |\bself\.|^ *)(_\w+)(?=[(:]|,| =)", text, re.MULTILINE))


def names_in(tables):
    return {name for table in tables for name in re.findall(r"\b_[A-Za-z]\w*", " ".join(table.values()))}


PROBED_AT_START = names_in(feature.attributes for feature in features.ALL)
PROBED_BEFORE_USE = names_in(feature.instance_attributes for feature in features.ALL)
USED = set().union(*map(private_names, INTERNALS.glob("*.py")))


def test_no_private_name_of_torch_is_used_outside_its_package():
    paths = [path for path in SOURCE.rglob("*.py") if path.parent != INTERNALS]
    allowed = (names_defined_in(paths) | words(NOT_TORCHS)) - USED
    about_torch = [path for path in paths if re.search(r"\btorch\b|\blayer\b|_train", path.read_text())]
    found = {str(path.relative_to(SOURCE)): sorted(private_names(path) - allowed) for path in about_torch}
    assert {path: names for path, names in found.items() if names} == {}


def test_each_private_name_is_probed_unless_its_loss_does_no_harm():
    assert words(NOT_PROBED) == USED - PROBED_AT_START - PROBED_BEFORE_USE


def test_the_installed_torch_has_all_that_is_probed(kernel):
    kernel.run("""
        %%torch_distribute -n 1 --job job --out problems
        import torch._dynamo, torch.distributed.fsdp, torch.distributed.tensor
        from spark_torch_magic.runtime.torch_internals import features
        problems = {feature.find_problem() for feature in features.ALL}
    """)
    assert kernel.value("problems, job.notices") == ({""}, [])


@pytest.fixture(scope="module")
def _renaming_place(tmp_path_factory):
    folder = tmp_path_factory.mktemp("renaming")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (folder / "renamed").write_text("")
    with Kernel(folder, {"PYTHONPATH": with_path(folder)}) as kernel:
        yield Place("local", kernel)


@pytest.fixture
def renaming(_renaming_place):
    for place in _renaming_place.lend():
        rename(place, "")
        place.kernel.run(REFERENCE)
        yield place


@pytest.fixture
def kept(renaming):
    yield from Kept(renaming).lend()


def rename(place, name):
    (place.kernel.folder / "renamed").write_text(name)
    place.kernel.run("__import__('sitecustomize').rename()")


@pytest.mark.long
def test_ddp_trains_as_ever_whichever_name_is_gone(renaming, tmp_path):
    kernel = renaming.kernel
    kernel.run("sent = torch.arange(3.0)")
    # The tables of `_world` are private too, though their own names do not say so.
    tables = {"pg_map", "pg_names", "pg_group_ranks", "group_count", "pg_to_tag"}
    for name in sorted(USED | PROBED_AT_START | tables):
        rename(renaming, name)
        kernel.run(PLAIN_TRAINING.format(folder=tmp_path / name, training=training("ddp")))
        distance, notices = kernel.value("distance(model, reference(3)), job.notices")
        assert distance < 1e-6, name
        expected = [True] * (name in PROBED_AT_START | tables | {"_dynamo"})
        what_is_off = "The check for repeated data has stopped" if name == "_dynamo" else "), so "
        assert [f"{name}_renamed" in each and what_is_off in each for each in notices] == expected, (name, notices)


def test_a_cold_rank_probes_torch_when_the_code_imports_it(kernel, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from spark_torch_magic.runtime.torch_internals import features\n"
        "features.GPU_PROFILES.attributes['torch'] = 'autograd._gone'\n"
    )
    kernel.run("def late(): __import__('torch.distributed.fsdp')")
    text = kernel.run(
        f"TorchDistributor(1, use_gpu=False, cold=True, env={{'PYTHONPATH': {with_path(tmp_path)!r}}}).run(late)"
    ).text
    assert text.count("is not as spark_torch_magic expects") == 1
    assert "(it has no torch.autograd._gone), so profiles have no GPU times." in text


@pytest.mark.parametrize("name", ["_split_tensor", "_get_root_mesh", "_single_tensor_adam", "_parameters"])
def test_a_sharded_model_trains_and_is_neither_saved_nor_returned_in_part(renaming, tmp_path, name):
    rename(renaming, name)
    cell = f"%%torch_distribute --checkpoint-dir {tmp_path} --out model\n{training('fsdp2')}step()\n"
    message = renaming.kernel.fail(cell + "save_checkpoint(model.state_dict())", "RankError").message
    assert "Nothing was saved" in message
    assert f"{name}_renamed" in message
    assert list(tmp_path.glob("*.pt")) == []
    reply = renaming.kernel.finish(renaming.kernel.start(cell))
    assert "`model` is sharded" in reply.message
    assert f"{name}_renamed" in reply.message


def test_a_sharded_checkpoint_is_not_loaded_as_whole_tensors(renaming, tmp_path):
    cell = f"%%torch_distribute --checkpoint-dir {tmp_path}\n{training('fsdp2')}"
    renaming.kernel.run(cell + "save_checkpoint(model.state_dict())")
    rename(renaming, "_rebuild_from_type_v2")
    assert "_rebuild_from_type_v2_renamed" in renaming.kernel.fail(cell + "load_checkpoint()", "RankError").message


@pytest.mark.parametrize("name", ["_cdata", "_fsdp_flattened"])
def test_the_inside_of_an_fsdp1_model_is_neither_saved_nor_returned(renaming, tmp_path, name):
    rename(renaming, name)
    cell = f"""
        %%torch_distribute --checkpoint-dir {tmp_path} --out net
        from torch.distributed.fsdp import FullyShardedDataParallel
        model = FullyShardedDataParallel(net := nn.Linear(4, 4), device_id=torch.device("cpu"), use_orig_params=True)
    """
    for last_line in ("", "    save_checkpoint(net.state_dict())"):
        assert f"{name}_renamed" in renaming.kernel.finish(renaming.kernel.start(cell + last_line)).message


@pytest.mark.parametrize("name", ["_get_sequence_number_for_group", "_update_default_pg"])
def test_kept_ranks_that_may_be_out_of_step_end(kept, name):
    rename(kept.place, name)
    for expected in ([True], []):
        kept.run("dist.barrier()")
        assert ["kept ranks end" in notice for notice in kept.notices] == expected
    reply = kept.fail("1 / rank; dist.all_reduce(torch.ones(1))", "RankError")
    assert re.search(f"could not be repaired: .*{name}_renamed", reply.traceback)


@pytest.mark.parametrize(("kind", "name"), [("ddp", "_has_rebuilt_buckets"), ("fsdp2", "_partial_reduce_output")])
def test_a_model_that_cannot_be_reset_keeps_its_weights(kept, kind, name):
    rename(kept.place, name)
    kept.run(training(kind) + "step()")
    assert "are kept" in kept.fail("step(lambda: 1 / rank)", "RankError").message
    assert any("could not be reset" in notice and f"{name}_renamed" in notice for notice in kept.notices)
    kept.run("", "--out model")
    assert kept.kernel.value("distance(model, reference(1))") < 1e-6


def test_without_write_counts_kept_ranks_still_get_changed_weights_and_are_told_what_they_miss(kept):
    rename(kept.place, "_version")
    kept.kernel.run("layer = nn.Linear(1, 1)")
    kept.run("layer")
    assert ["use --in" in notice for notice in kept.notices] == [True]
    kept.kernel.run("nn.init.constant_(layer.bias, 7)")
    assert kept.each("layer.bias.item()") == [7, 7]
