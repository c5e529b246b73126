// RUN: pipeline-opt %s | pipeline-opt | FileCheck %s
// RUN: pipeline-opt %s --emit-bytecode | pipeline-opt --mlir-print-op-generic | FileCheck %s

// CHECK: "kern.func"()
"kern.func"() ({
// CHECK-NEXT: !kern.ptr<i64>
^bb0(%p: !kern.ptr<i64>, %n: index, %mask: i1, %f: f32):
  // CHECK: "kern.axis"({{.*}}) {number = 0 : i64} :
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  // CHECK: "kern.part"() {axes = [0], count = 4 : i64} :
  %part = "kern.part"() {axes = [0], count = 4} : () -> index
  // CHECK: "kern.index"({{.*}}) {expr = "v1 - v0 - 1"} :
  %at = "kern.index"(%i, %n) {expr = "v1 - v0 - 1"} : (index, index) -> index
  // CHECK: "kern.load"({{.*}}) :
  %x = "kern.load"(%p, %at, %mask) : (!kern.ptr<i64>, index, i1) -> i64
  // CHECK: "kern.pick"({{.*}}) :
  %either = "kern.pick"(%part, %p, %p) : (index, !kern.ptr<i64>, !kern.ptr<i64>) -> !kern.ptr<i64>
  // CHECK: "kern.clamp"({{.*}}) :
  %valid = "kern.clamp"(%x, %n) : (i64, index) -> index
  // CHECK: "kern.assert"({{.*}}) {message = "out of range"} :
  "kern.assert"(%mask, %mask) {message = "out of range"} : (i1, i1) -> ()
  // CHECK: "kern.math"({{.*}}) {fn = "exp"} :
  %e = "kern.math"(%f) {fn = "exp"} : (f32) -> f32
  // CHECK: "kern.reduce"({{.*}}) {axes = [0], kind = "argmax"} :
  %top:2 = "kern.reduce"(%e, %x) {axes = [0], kind = "argmax"} : (f32, i64) -> (f32, i64)
  // CHECK: "kern.scan"({{.*}}) {axes = [0], kind = "sum"} :
  %running = "kern.scan"(%x) {axes = [0], kind = "sum"} : (i64) -> i64
  // CHECK: "kern.store"({{.*}}) {axes = [0], kind = "max"} :
  "kern.store"(%p, %valid, %mask, %running) {axes = [0], kind = "max"} : (!kern.ptr<i64>, index, i1, i64) -> ()
  // CHECK: facts = [{multiple = 16 : i64}, {max = 64 : i64, min = 1 : i64}, {}, {}], sym_name = "untiled"
}) {sym_name = "untiled", facts = [{multiple = 16}, {min = 1, max = 64}, {}, {}]} : () -> ()

"kern.func"() ({
^bb0(%n: index, %p: !kern.ptr<f32>):
  // CHECK: "kern.advance"({{.*}}) :
  %further = "kern.advance"(%p, %n) : (!kern.ptr<f32>, index) -> !kern.ptr<f32>
  // CHECK: "kern.program_id"() {dim = 1 : i64} :
  %program = "kern.program_id"() {dim = 1} : () -> index
  // CHECK: "kern.lane"() {axis = 1 : i64} :
  %lane = "kern.lane"() {axis = 1} : () -> i32
  // CHECK: "kern.barrier"() :
  "kern.barrier"() : () -> ()
  // CHECK: grid = "a0, 2", sym_name = "tiled", tile = [4, 32], warps = 2
}) {sym_name = "tiled", facts = [{}, {}], grid = "a0, 2", tile = [4, 32], warps = 2} : () -> ()
