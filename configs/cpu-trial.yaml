# A small model on CPUs, to try a Kubernetes set-up before it gets GPUs.
# The API listens on every interface, so set GUIDERAIL_API_KEYS.
device: cpu
http: {host: 0.0.0.0, port: 8000}
models:
  smollm2:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    replicas: {min: 1, max: 2}
    engine:
      max_model_len: 2048
