// A language model's decoding loop with no Python. Its key-value cache never leaves the device.
//
//   python examples/chat.py "Hello"
//   hostler prepare out/chat.hostler --size n=1:128 --buckets n=32,128 --donate cache -o deploy
//   decode deploy 20 504 3575 282 4649 314      prints the 20 token ids that follow the prompt's
#include <stdio.h>
#include <stdlib.h>

#include "hostler.h"

static void require(bool succeeded) {
  if (succeeded) return;
  fprintf(stderr, "decode: %s\n", hostler_error());
  exit(1);
}

int main(int count, char** words) {
  if (count < 4) return fputs("usage: decode FOLDER COUNT TOKEN...\n", stderr), 2;
  const int64_t length = count - 3;
  int32_t prompt[length];
  for (int i = 0; i < length; ++i) prompt[i] = atoi(words[3 + i]);

  hostler_model* model;
  require(!hostler_open(words[1], NULL, NULL, &model));
  const hostler_entry* start = hostler_find_entry(model, "start");
  require(start);
  // A step takes the cache's arrays and then tokens. It gives a token and then the cache's arrays.
  const size_t arrays = start->output_count;
  hostler_array inputs[arrays + 1], outputs[1 + arrays];
  require(!hostler_call(model, "start", NULL, 0, inputs, arrays));
  inputs[arrays] =
      (hostler_array){.dtype = HOSTLER_I32, .rank = 1, .shape = &length, .data = prompt};

  for (int step = 0; step < atoi(words[2]); ++step) {
    const char* entry = step ? "decode" : "prefill";
    require(!hostler_call(model, entry, inputs, arrays + 1, outputs, 1 + arrays));
    hostler_release(inputs, arrays + 1);
    for (size_t i = 0; i < arrays; ++i) inputs[i] = outputs[1 + i];
    inputs[arrays] = outputs[0];
    int32_t token;
    require(!hostler_read(&outputs[0], &token, sizeof token));
    printf("%d\n", token);
  }
  hostler_release(inputs, arrays + 1);
  hostler_close(model);
  return 0;
}
