/* Records a run as a CUDA graph when it comes a second time, and from then on launches that graph.
 * Runs are alike if their addresses and sizes are. The caller holds the program's lock. */
#include <stdlib.h>
#include <string.h>

#include "host.h"

static size_t key_length(void) {
  return 1 + description.output_count + description.input_count * (1 + PIPELINE_MAX_RANK);
}

static void write_key(const Call *c, int64_t *key) {
  *key++ = (int64_t)c->workspace;
  for (int i = 0; i < description.output_count; i++) *key++ = (int64_t)c->outputs[i].data;
  for (int i = 0; i < description.input_count; i++) {
    *key++ = (int64_t)c->inputs[i].data;
    for (int dim = 0; dim < PIPELINE_MAX_RANK; dim++)
      *key++ = dim < c->inputs[i].rank ? c->inputs[i].sizes[dim] : 0;
  }
}

/* The entry of a run that came before. A new run takes that of the least recent, and gets NULL. */
static Recording *recall(Call *c) {
  NAME_program *program = c->program;
  int64_t key[key_length()];
  write_key(c, key);
  Recording *oldest = program->recordings;
  for (Recording *each = oldest; each < program->recordings + MOST_RECORDINGS; each++) {
    if (each->last_run && !memcmp(each->key, key, sizeof key)) {
      each->last_run = ++program->runs;
      return each;
    }
    if (each->last_run < oldest->last_run) oldest = each;
  }
  if (oldest->graph) program->driver.cuGraphExecDestroy(oldest->graph); /* waits for no launch */
  *oldest = (Recording){oldest->key, NULL, ++program->runs};
  memcpy(oldest->key, key, sizeof key);
  return NULL;
}

void open_recordings(Call *c) {
  NAME_program *program = c->program;
  for (int i = 0; i < MOST_RECORDINGS; i++)
    if (!(program->recordings[i].key = calloc(key_length(), sizeof(int64_t))))
      fail(c, "out of host memory");
  void *stream = NULL;
  if (succeeded(c, program->driver.cuStreamCreate(&stream, STREAM_NON_BLOCKING), "making", "a stream"))
    program->recorder = stream;
}

void close_recordings(NAME_program *program) {
  for (Recording *each = program->recordings; each < program->recordings + MOST_RECORDINGS; each++) {
    if (each->graph) program->driver.cuGraphExecDestroy(each->graph);
    free(each->key);
  }
  if (program->recorder) program->driver.cuStreamDestroy_v2(program->recorder);
}

bool begin_replay(Call *c) {
  NAME_program *program = c->program;
  int is_captured = 0; /* by the caller, whose own graph then gets the steps */
  if (!program->recorder || program->driver.cuStreamIsCapturing(c->stream, &is_captured) ||
      is_captured || !(c->recording = recall(c)))
    return false;
  c->callers_stream = c->stream;
  if (c->recording->graph) return true;
  int status = program->driver.cuStreamBeginCapture_v2(program->recorder, CAPTURE_RELAXED);
  if (succeeded(c, status, "recording", "a CUDA graph"))
    c->stream = program->recorder;
  else
    c->recording = NULL;
  return false;
}

void end_replay(Call *c) {
  const Driver *driver = &c->program->driver;
  if (!c->recording) return;
  if (!c->recording->graph) {
    void *steps = NULL, *graph = NULL;
    int status = driver->cuStreamEndCapture(c->stream, &steps);
    if (!status && !c->failed) status = driver->cuGraphInstantiateWithFlags(&graph, steps, 0);
    if (steps) driver->cuGraphDestroy(steps);
    if (!succeeded(c, status, "recording", "a CUDA graph")) return;
    c->recording->graph = graph;
  }
  int status = driver->cuGraphLaunch(c->recording->graph, c->callers_stream);
  succeeded(c, status, "launching", "a CUDA graph");
}
