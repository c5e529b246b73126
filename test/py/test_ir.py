"""What `pipeline.ir` promises to the author of a pass."""

from pipeline import ir

NEGATIONS = """
func.func @f(%x: f32, %c: i1) -> f32 {
  %a = arith.negf %x : f32
  %b = scf.if %c -> f32 {
    %inner = arith.negf %a : f32
    scf.yield %inner : f32
  } else {
    scf.yield %a : f32
  }
  return %b : f32
}
"""


def test_a_walk_outlives_the_op_in_hand():
    with ir.session():
        module = ir.parse(NEGATIONS)
        for op in ir.walk(module.operation):
            if op.name == "arith.negf":
                ir.replace(op, [op.operands[0]])
        ir.verify(module)
        assert "negf" not in ir.text(module)
