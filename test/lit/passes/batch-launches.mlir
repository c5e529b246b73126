// RUN: pipeline-opt %s --split-input-file --verify-diagnostics --batch-launches | FileCheck %s

!short_buffer = !host.buffer<"256", "1", f32, "cpu">

// CHECK-LABEL: func.func @independent
func.func @independent(%a: !short_buffer, %b: !short_buffer, %c: !short_buffer, %d: !short_buffer) {
  // CHECK-NEXT: "host.launch"(%arg0, %arg1, %arg2, %arg3) {kernel = "k_x2"
  // CHECK-NEXT: return
  // CHECK: %[[WHICH:.*]] = "kern.axis"(%c2) {number = 0
  // CHECK: %[[FROM:.*]] = "kern.pick"(%[[WHICH]], %arg0, %arg2)
  // CHECK: %[[TO:.*]] = "kern.pick"(%[[WHICH]], %arg1, %arg3)
  // CHECK: "kern.load"(%[[FROM]],
  // CHECK: "kern.store"(%[[TO]], {{.*}} {axes = [0, 1]
  // CHECK-NOT: sym_name = "k"
  "host.launch"(%a, %b) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  "host.launch"(%c, %d) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  return
}

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %n = arith.constant 256 : index
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%q, %i, %true, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "k", facts = [{}, {}]} : () -> ()

// -----

!short_buffer = !host.buffer<"256", "1", f32, "cpu">

// CHECK-LABEL: func.func @both_read_one_buffer
func.func @both_read_one_buffer(%a: !short_buffer, %b: !short_buffer, %c: !short_buffer, %d: !short_buffer) {
  // CHECK-NEXT: "host.launch"(%arg0, %arg1, %arg0, %arg3) {kernel = "k_x2"
  "host.launch"(%a, %b) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  "host.launch"(%a, %d) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  return
}

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %n = arith.constant 256 : index
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%q, %i, %true, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "k", facts = [{}, {}]} : () -> ()

// -----

!short_buffer = !host.buffer<"256", "1", f32, "cpu">

// CHECK-LABEL: func.func @read_after_write
func.func @read_after_write(%a: !short_buffer, %b: !short_buffer, %c: !short_buffer, %d: !short_buffer) {
  // CHECK-COUNT-2: "host.launch"({{.*}}) {kernel = "k",
  "host.launch"(%a, %b) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  "host.launch"(%b, %d) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  return
}

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %n = arith.constant 256 : index
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%q, %i, %true, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "k", facts = [{}, {}]} : () -> ()

// -----

!short_buffer = !host.buffer<"256", "1", f32, "cpu">

// CHECK-LABEL: func.func @write_after_read
func.func @write_after_read(%a: !short_buffer, %b: !short_buffer, %c: !short_buffer, %d: !short_buffer) {
  // CHECK-COUNT-2: "host.launch"({{.*}}) {kernel = "k",
  "host.launch"(%a, %b) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  "host.launch"(%c, %a) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  return
}

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %n = arith.constant 256 : index
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%q, %i, %true, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "k", facts = [{}, {}]} : () -> ()

// -----

!short_buffer = !host.buffer<"256", "1", f32, "cpu">

// CHECK-LABEL: func.func @write_after_write
func.func @write_after_write(%a: !short_buffer, %b: !short_buffer, %c: !short_buffer, %d: !short_buffer) {
  // CHECK-COUNT-2: "host.launch"({{.*}}) {kernel = "k",
  "host.launch"(%a, %b) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  "host.launch"(%c, %b) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  return
}

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %n = arith.constant 256 : index
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%q, %i, %true, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "k", facts = [{}, {}]} : () -> ()

// -----

!short_buffer = !host.buffer<"256", "1", f32, "cpu">

// CHECK-LABEL: func.func @read_through_a_view
func.func @read_through_a_view(%a: !short_buffer, %b: !short_buffer, %c: !short_buffer, %d: !short_buffer) {
  // CHECK-COUNT-2: "host.launch"({{.*}}) {kernel = "k",
  "host.launch"(%a, %b) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  %view = "host.view"(%b) {offset = "0"} : (!short_buffer) -> !short_buffer
  "host.launch"(%view, %d) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  return
}

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %n = arith.constant 256 : index
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%q, %i, %true, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "k", facts = [{}, {}]} : () -> ()

// -----

!short_buffer = !host.buffer<"256", "1", f32, "cpu">

// CHECK-LABEL: func.func @call_in_between
func.func @call_in_between(%a: !short_buffer, %b: !short_buffer, %c: !short_buffer, %d: !short_buffer) {
  // CHECK-COUNT-2: "host.launch"({{.*}}) {kernel = "k",
  "host.launch"(%a, %b) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  %called = "host.call"(%a) {target = "f", kind = "fallback", arguments = "[[], {}]", writes = [], aliases = [-1]} : (!short_buffer) -> !short_buffer
  "host.launch"(%c, %d) {kernel = "k", scalars = ""} : (!short_buffer, !short_buffer) -> ()
  return
}

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %n = arith.constant 256 : index
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%q, %i, %true, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "k", facts = [{}, {}]} : () -> ()

// -----

!short_buffer = !host.buffer<"256", "1", f32, "cpu">

func.func @unknown_kernel(%a: !short_buffer) {
  // expected-error @below {{names the unknown kernel 'k'}}
  "host.launch"(%a) {kernel = "k", scalars = ""} : (!short_buffer) -> ()
  return
}
