# GLM-4.7 in FP8 (about 430 GB) on 4 H200, drafting with its own MTP layer.
# Never run on a GPU. The API listens on every interface, so set GUIDERAIL_API_KEYS.
device: gpu
http: {host: 0.0.0.0, port: 8000}
ingress: {replicas: {min: 2, max: 8}}
preprocessor: {replicas: {min: 2, max: 8}}
models:
  glm-4.7:
    source: zai-org/GLM-4.7-FP8
    family: glm47
    tensor_parallel: 4
    replicas: {min: 1, max: 2}
    max_queued: 128
    wake_timeout_s: 1800 # a stream waits this long for a replacement to load
    speculative: {method: mtp, num_speculative_tokens: 1}
    engine:
      max_model_len: 65536 # the model allows 202752, given the memory
      max_num_seqs: 128
      override_generation_config: {top_p: 0.95}
