"""The PTX emulator computes what a card would, or refuses."""

import numpy as np
import ptx
import pytest


def result_of(body, *inputs):
    """Runs statements on registers a and b of 64 bits, and returns the float32 pair in d."""
    text = f""".entry k() {{
        ld.param.b64 %rd1, [k_param_0]; ld.global.v2.b64 {{a, b}}, [%rd1];
        {body}; st.global.b64 [%rd1], d; ret; }}"""
    buffer = np.concatenate([np.frombuffer(x.tobytes().ljust(8, b"\0"), "f4") for x in inputs])
    return ptx.run(text, [buffer], [0], 1, 32)[0][:2].tolist()


def test_it_models_pairs_mixed_sums_and_flushing():
    pair, tiny, one = np.float32([1.5, -2]), np.float32(1e-40), np.float32(1)
    assert result_of("mul.rn.f32x2 d, a, b", pair, pair) == [2.25, 4]
    assert result_of("add.rn.f32.f16 d, a, b", np.float16(0.25), np.float32(4096))[0] == 4096.25
    assert result_of("div.approx.ftz.f32 d, a, b", one, -tiny)[0] == -np.inf
    assert result_of("sqrt.approx.ftz.f32 d, a", tiny, one)[0] == 0
    assert result_of("sqrt.rn.f32 d, a", tiny, one)[0] > 0


@pytest.mark.parametrize(
    "opcode", ["add.rz.f32", "add.sat.f32", "min.ftz.f32", "setp.lt.ftz.f32", "ex2.approx.f32"]
)
def test_it_refuses_what_it_does_not_model(opcode):
    with pytest.raises(NotImplementedError, match=opcode):
        result_of(f"{opcode} d, a, b", np.float32(1), np.float32(1))


def test_it_refuses_an_address_past_a_buffer_of_any_size():
    text = ".entry k() { ld.param.b64 %rd1, [k_param_0]; st.global.b32 [%rd1+4294967296], 1; ret; }"
    assert ptx.ends_written(text, [2**32 + 4], [0], 0, 32) == [2**32 + 4]
    with pytest.raises(ptx.KernelError, match="out of bounds"):
        ptx.ends_written(text, [2**32], [0], 0, 32)
