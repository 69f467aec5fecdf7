# Kimi K3 across two nodes of 8 B200: tensor parallel inside a node, a pipeline between them.
# Recipe: vllm-project/recipes at 8959cf6, models/moonshotai/Kimi-K3.yaml: multi_node_tp_pp on
# Blackwell. It drafts nothing; vLLM would take the `speculative` of kimi-k3.yaml here too.
# For vLLM 0.35: the `gpu-latest` extra, or the image. Never run on a GPU; sizes are arithmetic.
# The API listens on every interface, so set GUIDERAIL_API_KEYS.
device: gpu
http: {host: 0.0.0.0, port: 8000}
ingress: {replicas: {min: 2, max: 8}}
preprocessor: {replicas: {min: 2, max: 8}}
models:
  kimi-k3:
    source: moonshotai/Kimi-K3
    family: kimi_k3
    trust_remote_code: true # vLLM runs the checkpoint's tokenizer and image code
    tensor_parallel: 8
    pipeline_parallel: 2
    gpus_per_node: 8
    # On Kubernetes, name the resource of your RDMA device plugin. Without it NCCL uses TCP.
    # rdma: {rdma/ib: 1}
    max_queued: 128
    wake_timeout_s: 3600 # loading may take this long
    stall_timeout_s: 300 # a compile on the second node cannot be told from a hang
    # Where nodes have several networks, add NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.
    env:
      NCCL_CUMEM_ENABLE: "1"
      VLLM_ALLREDUCE_USE_FLASHINFER: "1"
      VLLM_ENGINE_READY_TIMEOUT_S: "3600"
      VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS: "1800" # a long prompt can hold a stage past 300 s
    engine:
      gpu_memory_utilization: 0.90 # at 0.95 a B200 runs out in the first forward pass
      max_num_batched_tokens: 8192
      # The cache holds about 80 agent turns of 95,000 tokens.
      max_num_seqs: 64
      load_format: fastsafetensors
      enable_flashinfer_autotune: false
      enable_prefix_caching: true
      kv_cache_dtype: fp8
      attention_config: {use_prefill_query_quantization: true, mla_prefill_backend: flashinfer}
      max_model_len: -1 # as much of the recipe's 1048576 as the KV cache holds
      override_generation_config: {top_p: 0.95}
