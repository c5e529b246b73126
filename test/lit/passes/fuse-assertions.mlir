// RUN: pipeline-opt %s --split-input-file --fuse | FileCheck %s

!buffer = !host.buffer<"256", "1", i1, "cpu">
!flags = !graph.tensor<"256", i1>

// CHECK-LABEL: func.func @shares_a_kernel
func.func @shares_a_kernel(%x: !buffer, %y: !buffer) {
  // CHECK: "host.launch"(%arg0, %arg1)
  // CHECK-NEXT: return
  // CHECK: "kern.assert"({{.*}}) {message = "false in check at model.py:7"}
  // CHECK: "kern.store"
  %a = "graph.read"(%x) : (!buffer) -> !flags
  "graph.assert"(%a) {message = "false"} : (!flags) -> () loc("check"("/home/author/model.py":7:0))
  "graph.write"(%y, %a) : (!buffer, !flags) -> ()
  return
}

// -----

// CHECK-LABEL: func.func @touches_no_memory
func.func @touches_no_memory() attributes {device = "cpu"} {
  // CHECK: %[[UNUSED:.*]] = "host.alloc"
  // CHECK: "host.launch"(%[[UNUSED]])
  // CHECK: "kern.assert"
  %never = "graph.constant"() {value = 0} : () -> !graph.tensor<"", i1>
  "graph.assert"(%never) {message = "false"} : (!graph.tensor<"", i1>) -> ()
  return
}

// -----

!indices_buffer = !host.buffer<"256", "1", i64, "cpu">
!indices = !graph.tensor<"256", i64>

// CHECK-LABEL: func.func @index_that_moves_no_address
func.func @index_that_moves_no_address(%at: !indices_buffer, %y: !indices_buffer) {
  // CHECK: "kern.assert"({{.*}}) {message = "index out of range
  %i = "graph.read"(%at) : (!indices_buffer) -> !indices
  %same = "graph.constant"() {value = 3} : () -> !indices
  %a = "graph.gather"(%same, %i) {limits = "256", map = "i0", policy = "check"} : (!indices, !indices) -> !indices
  "graph.write"(%y, %a) : (!indices_buffer, !indices) -> ()
  return
}
