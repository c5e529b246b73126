// RUN: pipeline-opt %s --fold-positions | FileCheck %s

!table = !host.buffer<"64", "1", f32, "cpu">
!values = !graph.tensor<"64", f32>
!picked = !graph.tensor<"32", f32>
!indices = !graph.tensor<"32", i64>
!number = !graph.tensor<"", i64>
!result = !host.buffer<"32", "1", f32, "cpu">

// CHECK-LABEL: func @indices_in_range
// CHECK-NEXT: %[[X:.*]] = "graph.read"
// CHECK-NEXT: "graph.view"(%[[X]]) {map = "d0*2"}
// CHECK-NEXT: "graph.write"
func.func @indices_in_range(%x: !table, %y: !result) {
  %a = "graph.read"(%x) : (!table) -> !values
  %i = "graph.iota"() {map = "d0"} : () -> !indices
  %two = "graph.constant"() {value = 2} : () -> !number
  %j = "graph.pointwise"(%i, %two) {fn = "mul"} : (!indices, !number) -> !indices
  %b = "graph.gather"(%a, %j) {map = "i0", limits = "64", policy = "check"} : (!values, !indices) -> !picked
  "graph.write"(%y, %b) : (!result, !picked) -> ()
  return
}

// CHECK-LABEL: func @indices_out_of_range
// CHECK: %[[J:.*]] = "graph.iota"() {map = "d0*3"}
// CHECK-NEXT: "graph.gather"(%{{.*}}, %[[J]])
func.func @indices_out_of_range(%x: !table, %y: !result) {
  %a = "graph.read"(%x) : (!table) -> !values
  %i = "graph.iota"() {map = "d0"} : () -> !indices
  %three = "graph.constant"() {value = 3} : () -> !number
  %j = "graph.pointwise"(%i, %three) {fn = "mul"} : (!indices, !number) -> !indices
  %b = "graph.gather"(%a, %j) {map = "i0", limits = "64", policy = "check"} : (!values, !indices) -> !picked
  "graph.write"(%y, %b) : (!result, !picked) -> ()
  return
}

// CHECK-LABEL: func @true_assertion
// CHECK-NEXT: return
func.func @true_assertion() {
  %i = "graph.iota"() {map = "d0"} : () -> !indices
  %n = "graph.constant"() {value = 32} : () -> !number
  %m = "graph.pointwise"(%i, %n) {fn = "lt"} : (!indices, !number) -> !graph.tensor<"32", i1>
  "graph.assert"(%m) {message = "never"} : (!graph.tensor<"32", i1>) -> ()
  return
}

// CHECK-LABEL: func @product_that_wraps
// CHECK: fn = "mul"
// CHECK: "graph.assert"
func.func @product_that_wraps() {
  %i = "graph.iota"() {map = "d0"} : () -> !indices
  %huge = "graph.constant"() {value = 1152921504606846976} : () -> !number
  %zero = "graph.constant"() {value = 0} : () -> !number
  %j = "graph.pointwise"(%i, %huge) {fn = "mul"} : (!indices, !number) -> !indices
  %m = "graph.pointwise"(%j, %zero) {fn = "ge"} : (!indices, !number) -> !graph.tensor<"32", i1>
  "graph.assert"(%m) {message = "negative"} : (!graph.tensor<"32", i1>) -> ()
  return
}
