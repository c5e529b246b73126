// RUN: pipeline-opt %s | pipeline-opt | FileCheck %s
// RUN: pipeline-opt %s --emit-bytecode | pipeline-opt --mlir-print-op-generic | FileCheck %s

!buffer = !host.buffer<"s0, 8", "8, 1", f32, "cpu">
!rows = !graph.tensor<"s0, 8", f32>
!indices = !graph.tensor<"s0, 8", i64>
!column = !graph.tensor<"s0, 1", f32>
!positions = !graph.tensor<"s0, 1", i64>
!number = !graph.tensor<"", f32>
!flag = !graph.tensor<"", i1>

func.func @every_op(%buffer: !buffer) {
  // CHECK: "graph.read"({{.*}}) :
  %x = "graph.read"(%buffer) : (!buffer) -> !rows
  // CHECK-SAME: -> !graph.tensor<"s0, 8", f32>
  // CHECK: "graph.constant"() {value = 5.000000e-01 : f64} :
  %half = "graph.constant"() {value = 5.000000e-01 : f64} : () -> !number
  // CHECK: "graph.constant"() {value = 1 : i64} :
  %all = "graph.constant"() {value = 1} : () -> !flag
  // CHECK: "graph.iota"() {map = "7 - d1"} :
  %i = "graph.iota"() {map = "7 - d1"} : () -> !indices
  // CHECK: "graph.scalar"() {symbol = "f0"} :
  %scale = "graph.scalar"() {symbol = "f0"} : () -> !number
  // CHECK: "graph.pointwise"({{.*}}) {fn = "fma"} :
  %scaled = "graph.pointwise"(%x, %scale, %half) {fn = "fma"} : (!rows, !number, !number) -> !rows
  // CHECK: "graph.view"({{.*}}) {map = "d0, 7"} :
  %last = "graph.view"(%x) {map = "d0, 7"} : (!rows) -> !column
  // CHECK: "graph.pad"({{.*}}) {map = "d0, d1 - 1"} :
  %shifted = "graph.pad"(%x, %half) {map = "d0, d1 - 1"} : (!rows, !number) -> !rows
  // CHECK: "graph.cat"({{.*}}) {dim = 1 : i64} :
  %both = "graph.cat"(%x, %last) {dim = 1} : (!rows, !column) -> !graph.tensor<"s0, 9", f32>
  // CHECK: "graph.gather"({{.*}}) {limits = "8", map = "d0, i0", policy = "wrap"} :
  %picked = "graph.gather"(%x, %i) {limits = "8", map = "d0, i0", policy = "wrap"} : (!rows, !indices) -> !rows
  // CHECK: "graph.reduce"({{.*}}) {dims = [1], kind = "argmax"} :
  %top:2 = "graph.reduce"(%x, %i) {dims = [1], kind = "argmax"} : (!rows, !indices) -> (!column, !positions)
  // CHECK: "graph.scan"({{.*}}) {dim = 1 : i64, kind = "sum"} :
  %running = "graph.scan"(%x) {dim = 1, kind = "sum"} : (!rows) -> !rows
  // CHECK: "graph.write"({{.*}}) :
  "graph.write"(%buffer, %last) : (!buffer, !column) -> ()
  // CHECK: "graph.scatter"({{.*}}) {kind = "sum", limits = "8", map = "d0, i0", policy = "check"} :
  "graph.scatter"(%buffer, %x, %all, %i) {kind = "sum", limits = "8", map = "d0, i0", policy = "check"} : (!buffer, !rows, !flag, !indices) -> ()
  return
}
