"""Build an ONNX `Loop` from a Python function."""

from collections.abc import Callable, Sequence

from onnxscript import OpBuilder, ir

_UNBOUNDED_ITERATIONS = 1_000_000

# (op, iteration index, *states) -> (whether to continue, *next states)
type LoopBody = Callable[..., Sequence[ir.Value]]


def run_loop(
    op: OpBuilder,
    name: str,
    body: LoopBody,
    initial_states: Sequence[ir.Value],
    state_ranks: Sequence[int],
    max_iterations: ir.Value | int = _UNBOUNDED_ITERATIONS,
    should_start: ir.Value | bool = True,
) -> list[ir.Value]:
    """Apply `body` to float32 states until it returns false or `max_iterations` is reached. Return the last states."""

    def trace_body(op: OpBuilder, index: ir.Value, _condition: ir.Value, *states: ir.Value) -> Sequence[ir.Value]:
        op.builder.push_module(name)  # a subgraph must not reuse the value names of the outer graph
        return body(op, index, *states)

    def declare_states(prefix: str) -> list[ir.Value]:
        return [ir.val(f"{prefix}_{index}", ir.DataType.FLOAT, [None] * rank) for index, rank in enumerate(state_ranks)]

    graph = op.builder.subgraph(
        trace_body,
        inputs=[
            ir.val(f"{name}_index", ir.DataType.INT64, []),
            ir.val(f"{name}_condition", ir.DataType.BOOL, []),
            *declare_states(f"{name}_state"),
        ],
        outputs=[ir.val(f"{name}_next_condition", ir.DataType.BOOL, []), *declare_states(f"{name}_next_state")],
        name=name,
    )
    outputs = op.Loop(max_iterations, should_start, *initial_states, body=graph, _outputs=len(initial_states))
    final_states = [outputs] if len(initial_states) == 1 else list(outputs)
    # ONNX infers no rank for a loop's output, and shape inference of a later `Resize` fails without one.
    for state, rank in zip(final_states, state_ranks, strict=True):
        state.dtype = ir.DataType.FLOAT
        state.shape = ir.Shape([None] * rank)
    return final_states
