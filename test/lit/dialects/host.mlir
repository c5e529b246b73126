// RUN: pipeline-opt %s | pipeline-opt | FileCheck %s
// RUN: pipeline-opt %s --emit-bytecode | pipeline-opt --mlir-print-op-generic | FileCheck %s

!matrix = !host.buffer<"s0, 8", "8, 1", f32, "cuda:0">
!row = !host.buffer<"8", "1", f32, "cuda:0">

func.func @every_op(%x: !matrix) attributes {symbols = {s0 = {min = 2, hint = 64}}} {
  // CHECK: "host.alloc"() :
  %new = "host.alloc"() : () -> !matrix
  // CHECK-SAME: -> !host.buffer<"s0, 8", "8, 1", f32, "cuda:0">
  // CHECK: "host.view"({{.*}}) {offset = "s0*8 - 8"} :
  %row = "host.view"(%x) {offset = "s0*8 - 8"} : (!matrix) -> !row
  // CHECK: "host.constant"() {key = ""} :
  %none = "host.constant"() {key = ""} : () -> !host.object
  // CHECK-SAME: -> !host.object
  // CHECK: "host.eval"() {code = "math.isqrt(s0)"} :
  %root = "host.eval"() {code = "math.isqrt(s0)"} : () -> !host.scalar<"s1">
  // CHECK-SAME: -> !host.scalar<"s1">
  // CHECK: "host.call"({{.*}}) {aliases = [0], arguments = "{{.*}}", kind = "fallback", target = "f", writes = [0]} :
  %called = "host.call"(%x, %none) {aliases = [0], arguments = "[[], {}]", kind = "fallback", target = "f", writes = [0]} : (!matrix, !host.object) -> !matrix
  // CHECK: "host.launch"({{.*}}) {kernel = "copy", scalars = "s0, s1"} :
  "host.launch"(%row, %new) {kernel = "copy", scalars = "s0, s1"} : (!row, !matrix) -> ()
  // CHECK: "host.free"({{.*}}) :
  "host.free"(%row, %none) : (!row, !host.object) -> ()
  return
}
