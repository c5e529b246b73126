// RUN: pipeline-opt %s --split-input-file --verify-diagnostics

func.func @alloc_of_an_object() {
  // expected-error @below {{expects a buffer, found !host.object}}
  %r = "host.alloc"() : () -> !host.object
  return
}

// -----

func.func @missing_stride() {
  // expected-error @below {{expects as many strides as sizes}}
  %r = "host.alloc"() : () -> !host.buffer<"4, 8", "1", f32, "cpu">
  return
}

// -----

func.func @offset_is_no_expression(%a: !host.buffer<"4", "1", f32, "cpu">) {
  // expected-error @below {{'1, 2' is not an integer expression}}
  %r = "host.view"(%a) {offset = "1, 2"} : (!host.buffer<"4", "1", f32, "cpu">) -> !host.buffer<"4", "1", f32, "cpu">
  return
}

// -----

func.func @view_moves(%a: !host.buffer<"4", "1", f32, "cpu">) {
  // expected-error @below {{cannot change the device}}
  %r = "host.view"(%a) {offset = "0"} : (!host.buffer<"4", "1", f32, "cpu">) -> !host.buffer<"4", "1", f32, "cuda:0">
  return
}

// -----

func.func @view_of_a_view(%a: !host.buffer<"4", "1", f32, "cpu">) {
  %v = "host.view"(%a) {offset = "0"} : (!host.buffer<"4", "1", f32, "cpu">) -> !host.buffer<"4", "1", f32, "cpu">
  // expected-error @below {{expects a source that is no view}}
  %r = "host.view"(%v) {offset = "0"} : (!host.buffer<"4", "1", f32, "cpu">) -> !host.buffer<"4", "1", f32, "cpu">
  return
}

// -----

func.func @unknown_kind(%a: !host.buffer<"4", "1", f32, "cpu">) {
  // expected-error @below {{has the unknown kind 'remote'}}
  %r = "host.call"(%a) {target = "aten.neg.default", kind = "remote", arguments = "[[], {}]", writes = [], aliases = [-1]} : (!host.buffer<"4", "1", f32, "cpu">) -> !host.buffer<"4", "1", f32, "cpu">
  return
}

// -----

func.func @arguments_without_keywords(%a: !host.buffer<"4", "1", f32, "cpu">) {
  // expected-error @below {{expects its arguments as JSON: [args, kwargs]}}
  %r = "host.call"(%a) {target = "aten.neg.default", kind = "fallback", arguments = "[[]]", writes = [], aliases = [-1]} : (!host.buffer<"4", "1", f32, "cpu">) -> !host.buffer<"4", "1", f32, "cpu">
  return
}

// -----

func.func @writes_past_the_operands(%a: !host.buffer<"4", "1", f32, "cpu">) {
  // expected-error @below {{writes an unknown operand}}
  %r = "host.call"(%a) {target = "aten.neg.default", kind = "fallback", arguments = "[[], {}]", writes = [1], aliases = [-1]} : (!host.buffer<"4", "1", f32, "cpu">) -> !host.buffer<"4", "1", f32, "cpu">
  return
}

// -----

func.func @writes_a_string(%a: !host.buffer<"4", "1", f32, "cpu">) {
  // expected-error @below {{has malformed attributes}}
  %r = "host.call"(%a) {target = "aten.neg.default", kind = "fallback", arguments = "[[], {}]", writes = ["a"], aliases = [-1]} : (!host.buffer<"4", "1", f32, "cpu">) -> !host.buffer<"4", "1", f32, "cpu">
  return
}

// -----

func.func @missing_alias(%a: !host.buffer<"4", "1", f32, "cpu">) {
  // expected-error @below {{expects one entry of 'aliases' for each result}}
  %r = "host.call"(%a) {target = "aten.neg.default", kind = "fallback", arguments = "[[], {}]", writes = [], aliases = []} : (!host.buffer<"4", "1", f32, "cpu">) -> !host.buffer<"4", "1", f32, "cpu">
  return
}

// -----

func.func @aliases_past_the_operands(%a: !host.buffer<"4", "1", f32, "cpu">) {
  // expected-error @below {{aliases an unknown operand}}
  %r = "host.call"(%a) {target = "aten.neg.default", kind = "fallback", arguments = "[[], {}]", writes = [], aliases = [1]} : (!host.buffer<"4", "1", f32, "cpu">) -> !host.buffer<"4", "1", f32, "cpu">
  return
}

// -----

func.func @eval_gives_a_buffer() {
  // expected-error @below {{expects a scalar result}}
  %r = "host.eval"() {code = "1"} : () -> !host.buffer<"4", "1", f32, "cpu">
  return
}

// -----

func.func @constant_scalar() {
  // expected-error @below {{expects a buffer or an object}}
  %r = "host.constant"() {key = "c"} : () -> !host.scalar<"s0">
  return
}

// -----

func.func @launch_on_two_devices(%a: !host.buffer<"4", "1", f32, "cpu">, %b: !host.buffer<"4", "1", f32, "cuda:0">) {
  // expected-error @below {{expects buffers on exactly one device}}
  "host.launch"(%a, %b) {kernel = "k", scalars = ""} : (!host.buffer<"4", "1", f32, "cpu">, !host.buffer<"4", "1", f32, "cuda:0">) -> ()
  return
}

// -----

func.func @scalars_are_no_expressions(%a: !host.buffer<"4", "1", f32, "cpu">) {
  // expected-error @below {{'s0 s1' is not an integer expression}}
  "host.launch"(%a) {kernel = "k", scalars = "s0 s1"} : (!host.buffer<"4", "1", f32, "cpu">) -> ()
  return
}

// -----

func.func @free_of_nothing() {
  // expected-error @below {{expects at least one value}}
  "host.free"() : () -> ()
  return
}
