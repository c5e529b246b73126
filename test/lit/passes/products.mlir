// RUN: pipeline-opt %s --fuse | FileCheck %s --check-prefix=FUSED
// RUN: pipeline-opt %s --fuse --tile --canonicalize --cse | FileCheck %s --check-prefix=TILED
// RUN: pipeline-opt %s --emit=ttir | FileCheck %s --check-prefix=TTIR
// RUN: pipeline-opt %s --verify-masks

!bytes = !graph.tensor<"4000, 1000, 1", i8>
!left = !graph.tensor<"4000, 1000, 1", bf16>
!right = !graph.tensor<"1, 1000, 4000", bf16>
!sums = !graph.tensor<"4000, 1, 4000", f32>
!a = !host.buffer<"4000, 1000, 1", "1000, 1, 1", i8, "cpu">
!b = !host.buffer<"1, 1000, 4000", "1, 1, 1000", bf16, "cpu">
!c = !host.buffer<"4000, 1, 4000", "4000, 1, 1", f32, "cpu">

// The prologue and the epilogue are in the one kernel.
// FUSED-COUNT-1: "host.launch"
// FUSED-NEXT: return
// FUSED: arith.sitofp
// FUSED: "kern.contract"
// FUSED: math.absf

// Both operands are zeroed past the depth, and the loop carries the sum into the product.
// TILED: scf.for {{.*}} iter_args(%[[SUM:.*]] =
// TILED: %[[A:.*]] = arith.select %[[LIVE:[^,]*]],
// TILED: %[[B:.*]] = arith.select %[[LIVE]],
// TILED: "kern.contract"(%[[A]], %[[B]], %[[SUM]])

// TTIR: "tt.dot"
// TTIR: tt.num_stages
func.func @main(%a: !a, %b: !b, %c: !c) {
  %x = "graph.read"(%a) : (!a) -> !bytes
  %y = "graph.read"(%b) : (!b) -> !right
  %n = "graph.pointwise"(%x) {fn = "cast"} : (!bytes) -> !left
  %p = "graph.contract"(%n, %y) {dims = [1], precision = "ieee"} : (!left, !right) -> !sums
  %r = "graph.pointwise"(%p) {fn = "abs"} : (!sums) -> !sums
  "graph.write"(%c, %r) : (!c, !sums) -> ()
  return
}
