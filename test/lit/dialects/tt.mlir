// RUN: pipeline-opt %s | pipeline-opt | FileCheck %s
// RUN: pipeline-opt %s --emit-bytecode | pipeline-opt --mlir-print-op-generic | FileCheck %s

!floats = tensor<8xf32>
!integers = tensor<8xi32>
!pointers = tensor<8x!tt.ptr<f32>>

// CHECK: "tt.func"()
"tt.func"() ({
^bb0(%p: !tt.ptr<f32>, %mask: tensor<8xi1>):
  // CHECK: "tt.get_program_id"() {axis = 2 : i32} :
  %program = "tt.get_program_id"() {axis = 2 : i32} : () -> i32
  // CHECK: "tt.make_range"() {end = 8 : i32, start = 0 : i32} :
  %lanes = "tt.make_range"() {end = 8 : i32, start = 0 : i32} : () -> !integers
  // CHECK: "tt.splat"({{.*}}) :
  %base = "tt.splat"(%p) : (!tt.ptr<f32>) -> !pointers
  // CHECK-SAME: -> tensor<8x!tt.ptr<f32>>
  // CHECK: "tt.addptr"({{.*}}) :
  %at = "tt.addptr"(%base, %lanes) : (!pointers, !integers) -> !pointers
  // CHECK: "tt.load"({{.*}}) :
  %x = "tt.load"(%at, %mask) : (!pointers, tensor<8xi1>) -> !floats
  // CHECK: "tt.expand_dims"({{.*}}) {axis = 0 : i32} :
  %row = "tt.expand_dims"(%x) {axis = 0 : i32} : (!floats) -> tensor<1x8xf32>
  // CHECK: "tt.broadcast"({{.*}}) :
  %rows = "tt.broadcast"(%row) : (tensor<1x8xf32>) -> tensor<4x8xf32>
  // CHECK: "tt.bitcast"({{.*}}) :
  %bits = "tt.bitcast"(%x) : (!floats) -> !integers
  // CHECK: "tt.precise_divf"({{.*}}) :
  %one = "tt.precise_divf"(%x, %x) : (!floats, !floats) -> !floats
  // CHECK: "tt.mulhiui"({{.*}}) :
  %high = "tt.mulhiui"(%bits, %lanes) : (!integers, !integers) -> !integers
  // CHECK: "tt.extern_elementwise"({{.*}}) {symbol = "__nv_expf"} :
  %e = "tt.extern_elementwise"(%x) {symbol = "__nv_expf"} : (!floats) -> !floats
  // CHECK: "tt.store"({{.*}}) :
  "tt.store"(%at, %e) : (!pointers, !floats) -> ()
  // CHECK: "tt.atomic_rmw"({{.*}}) {atomic_rmw_op = 5 : i32} :
  %old = "tt.atomic_rmw"(%at, %e) {atomic_rmw_op = 5 : i32} : (!pointers, !floats) -> !floats
  // CHECK: "tt.atomic_cas"({{.*}}) :
  %found = "tt.atomic_cas"(%at, %old, %e) : (!pointers, !floats, !floats) -> !floats
  // CHECK: "tt.assert"({{.*}}) {message = "out of range"} :
  "tt.assert"(%mask) {message = "out of range"} : (tensor<8xi1>) -> ()
  // CHECK: "tt.reduce"(
  // CHECK: "tt.reduce.return"(
  // CHECK-NEXT: axis = 0 : i32
  %reduce = "tt.reduce"(%x) ({
  ^bb0(%a: f32, %b: f32):
    %sum = arith.addf %a, %b : f32
    "tt.reduce.return"(%sum) : (f32) -> ()
  }) {axis = 0 : i32} : (!floats) -> f32
  // CHECK: "tt.scan"(
  // CHECK: "tt.scan.return"(
  // CHECK-NEXT: axis = 0 : i32
  %scan = "tt.scan"(%x) ({
  ^bb0(%a: f32, %b: f32):
    %sum = arith.addf %a, %b : f32
    "tt.scan.return"(%sum) : (f32) -> ()
  }) {axis = 0 : i32} : (!floats) -> !floats
  // CHECK: "tt.return"() :
  "tt.return"() : () -> ()
  // CHECK: sym_name = "every_op"
}) {sym_name = "every_op", function_type = (!tt.ptr<f32>, tensor<8xi1>) -> ()} : () -> ()
