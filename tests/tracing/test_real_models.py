"""Other people's code raises no alarm under a trace, and gives the results that it gives without.

`--all-models` runs every architecture; by default a sample runs.
"""

import pytest
import torch

from numguard import IndexOutOfBoundsError, NonFiniteError, trace
from numguard.tracing import Trace

geometry, peft, transformers = map(pytest.importorskip, ("kornia.geometry", "peft", "transformers"))
architectures = pytest.importorskip("tests.tracing.architectures")
ARCHITECTURES = architectures.ARCHITECTURES

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.filterwarnings("ignore")]

SAMPLE = "llama mixtral bloom t5 mpnet longformer deberta-v2 swin whisper wav2vec2".split()  # noqa: SIM905


def pytest_generate_tests(metafunc):
    if "architecture" in metafunc.fixturenames:
        everything = metafunc.config.getoption("all_models")
        metafunc.parametrize("architecture", ARCHITECTURES if everything else SAMPLE)


def assert_unchanged(program):
    """As under `numguard run`: the trace is there while the model is built, and finds it."""
    transformers.set_seed(0)
    expected = program()
    transformers.set_seed(0)
    with Trace(None, None, outputs=True) as traced:
        results = program()
    assert not traced.harms, str(traced.harm)
    # A GPU's atomic sums land in any order, traced or not.
    exact = {"rtol": 0, "atol": 0} if torch.get_default_device().type == "cpu" else {}
    torch.testing.assert_close(results, expected, **exact)


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss = model.train()(**batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return [loss, *model.parameters()]


def generate(model, batch):
    prompt = {name: each for name, each in batch.items() if name != "labels"}
    options = {"max_new_tokens": 3, "min_new_tokens": 2, **prompt}
    return [
        model.eval().generate(do_sample=True, top_k=5, top_p=0.9, **options),
        torch.inference_mode()(model.generate)(num_beams=2, **options),
    ]


def test_there_are_enough():
    assert len(ARCHITECTURES) >= 40 and set(SAMPLE) <= set(ARCHITECTURES)


@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.sample(4)
@pytest.mark.exhaustive(on=["reference"])
def test_a_padded_training_step_and_generation(architecture, attention):
    def program():
        model, batch = (
            architectures.build(architecture, attention),
            architectures.batch(architecture),
        )
        return train(model, batch) + (generate(model, batch) if model.can_generate() else [])

    assert_unchanged(program)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
@pytest.mark.exhaustive(on=["reference"])
def test_a_lora_classifier(options):
    def program():
        config = architectures.build("roberta").config
        model = transformers.AutoModelForSequenceClassification.from_config(config)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, **options))
        model.gradient_checkpointing_enable()
        trained = train(model, architectures.batch("roberta") | {"labels": torch.tensor([0, 1])})
        return [*trained, *model.merge_and_unload().parameters()]

    assert_unchanged(program)


def camera():
    return torch.tensor([[[8.0, 0.0, 4.0], [0.0, 8.0, 4.0], [0.0, 0.0, 1.0]]])


def pose(x):
    rotation = geometry.axis_angle_to_rotation_matrix(x[:1, 0] * 0.1)
    return geometry.Rt_to_matrix4x4(rotation, x[:1, 1, :, None] * 0.1)


def picture(x):
    return x.mean() + torch.rand(1, 1, 8, 8)


KORNIA = {
    "project": lambda x: geometry.project_points(x[0], camera()),
    "unproject": lambda x: geometry.unproject_points(x[0, :, :2], x[0, :, 2:], camera()),
    "rotations": lambda x: geometry.rotation_matrix_to_axis_angle(
        geometry.axis_angle_to_rotation_matrix(x[0])
    ),
    "quaternions": lambda x: geometry.quaternion_exp_to_log(
        geometry.axis_angle_to_quaternion(x[0])
    ),
    "lie groups": lambda x: geometry.Se3.exp(x[0, :6].reshape(3, 6)).log(),
    "homography": lambda x: geometry.find_homography_dlt(x[..., :2], x[..., 1:] * 2),
    "fundamental": lambda x: geometry.find_fundamental(x[..., :2], x[..., 1:].sin()),
    "triangulation": lambda x: geometry.triangulate_points(
        camera() @ pose(x)[:, :3], camera() @ torch.eye(4)[:3], x[..., :2], x[..., 1:]
    ),
    "undistortion": lambda x: geometry.undistort_points(x[..., :2], camera(), x[:, :4, 0] * 0.01),
    "warp": lambda x: geometry.warp_perspective(picture(x), pose(x)[:, :3, :3], (8, 8)),
    "depth warp": lambda x: geometry.warp_frame_depth(picture(x), picture(x), pose(x), camera()),
    "normals": lambda x: geometry.depth_to_normals(picture(x), camera()),
    "soft argmax": lambda x: geometry.spatial_soft_argmax2d(picture(x)),
}


@pytest.mark.parametrize("name", KORNIA)
def test_kornias_geometry(name):
    def program():
        x = (torch.rand(1, 12, 3) + 0.5).requires_grad_()
        result = KORNIA[name](x)
        result.square().sum().backward()
        return result, x.grad

    assert_unchanged(program)


def test_a_fault_in_a_library_shows_the_librarys_lines():
    model, batch = architectures.build("gpt2"), architectures.batch("gpt2")
    model.transformer.h[1].mlp.c_fc.weight.data.fill_(3e38)
    with pytest.raises(NonFiniteError) as caught, trace(model):
        model(**batch).loss.backward()
    origin = caught.value.origin
    assert origin.module == "transformer.h.1.mlp.c_fc" and origin.filename == __file__
    assert len({step.library for step in origin.path}) > 3
    assert "modeling_gpt2.py:" in str(origin).partition("  path ")[2]


def test_a_token_past_the_table():
    model, batch = architectures.build("llama"), architectures.batch("llama")
    batch["input_ids"][1, 6] = architectures.VOCABULARY
    with pytest.raises(IndexOutOfBoundsError) as caught, trace(model):
        model(**batch)
    assert (caught.value.position, caught.value.origin.module) == ((1, 6), "model.embed_tokens")


def test_no_label_counts_under_a_trainer(tmp_path, on_device):
    model = architectures.build("gpt2")
    sample = {"input_ids": [3, 4, 5], "labels": [-100] * 3}
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, use_cpu=on_device.type == "cpu", report_to=[], disable_tqdm=True
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # more would mean DataParallel, and NCCL
    with pytest.raises(NonFiniteError) as caught, trace(model), torch.device("cpu"):
        transformers.Trainer(model, arguments, train_dataset=[sample] * 8).train()
    hint = caught.value.origin.hint
    assert "no label counts" in hint.lower() and "depth" not in hint
