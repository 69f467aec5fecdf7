apiVersion: ray.io/v1
kind: RayService
metadata:
  name: guiderail
spec:
  excludeHeadPodFromServeSvc: true
  serveService:
    spec:
      ports:
      - name: serve
        port: 8000
        targetPort: serve
  upgradeStrategy:
    type: NewCluster
  rayClusterDeletionDelaySeconds: 1800
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
    - name: guiderail
      route_prefix: /
      import_path: guiderail.cluster.manifests.applications:front
      deployments:
      - name: Ingress
        user_config:
          models:
            glm-4.7:
              source: zai-org/GLM-4.7-FP8
              family: glm47
              tensor_parallel: 4
              node_labels:
                gpu: h200
              speculative:
                method: mtp
                num_speculative_tokens: 1
              grammar_drafts: true
              engine:
                gpu_memory_utilization: 0.95
                max_model_len: 202752
                max_num_seqs: 8
                override_generation_config:
                  top_p: 0.95
              chat_template_kwargs:
                clear_thinking: false
              replicas:
                max: 2
                target_requests: 4
              max_queued: 32
              wake_timeout_s: 1800.0
            kimi-k3:
              source: moonshotai/Kimi-K3
              family: kimi_k3
              tensor_parallel: 8
              node_labels:
                gpu: b300
              speculative:
                method: dspark
                model: RedHatAI/Kimi-K3-speculator.dspark
                num_speculative_tokens: 8
                draft_sample_method: probabilistic
                rejection_sample_method: block
              trust_remote_code: true
              engine:
                gpu_memory_utilization: 0.95
                max_num_seqs: 24
                load_format: fastsafetensors
                enable_flashinfer_autotune: false
                enable_prefix_caching: true
                kv_cache_dtype: fp8
                attention_config:
                  use_prefill_query_quantization: true
                  mla_prefill_backend: flashinfer
                max_model_len: -1
                override_generation_config:
                  top_p: 0.95
              env:
                VLLM_ALLREDUCE_USE_FLASHINFER: '1'
                VLLM_ENGINE_READY_TIMEOUT_S: '3600'
              wake_timeout_s: 3600.0
          routes:
            assistant:
              glm-4.7: 90.0
              kimi-k3: 10.0
          keys_required: true
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          target_ongoing_requests: 200
          upscale_delay_s: 10
          downscale_delay_s: 300
          look_back_period_s: 12
          policy:
            policy_function: guiderail.deployments.pressure:replicas_needed
        max_ongoing_requests: 100000
        graceful_shutdown_timeout_s: 1800
        health_check_period_s: 2
        health_check_timeout_s: 10
        ray_actor_options:
          num_cpus: 1
          label_selector:
            guiderail-role: '!engine'
        logging_config:
          enable_access_log: false
        max_replicas_per_node: 1
      - name: Preprocessor
        user_config:
          models:
            glm-4.7:
              source: zai-org/GLM-4.7-FP8
              family: glm47
              tensor_parallel: 4
              node_labels:
                gpu: h200
              speculative:
                method: mtp
                num_speculative_tokens: 1
              grammar_drafts: true
              engine:
                gpu_memory_utilization: 0.95
                max_model_len: 202752
                max_num_seqs: 8
                override_generation_config:
                  top_p: 0.95
              chat_template_kwargs:
                clear_thinking: false
              replicas:
                max: 2
                target_requests: 4
              max_queued: 32
              wake_timeout_s: 1800.0
            kimi-k3:
              source: moonshotai/Kimi-K3
              family: kimi_k3
              tensor_parallel: 8
              node_labels:
                gpu: b300
              speculative:
                method: dspark
                model: RedHatAI/Kimi-K3-speculator.dspark
                num_speculative_tokens: 8
                draft_sample_method: probabilistic
                rejection_sample_method: block
              trust_remote_code: true
              engine:
                gpu_memory_utilization: 0.95
                max_num_seqs: 24
                load_format: fastsafetensors
                enable_flashinfer_autotune: false
                enable_prefix_caching: true
                kv_cache_dtype: fp8
                attention_config:
                  use_prefill_query_quantization: true
                  mla_prefill_backend: flashinfer
                max_model_len: -1
                override_generation_config:
                  top_p: 0.95
              env:
                VLLM_ALLREDUCE_USE_FLASHINFER: '1'
                VLLM_ENGINE_READY_TIMEOUT_S: '3600'
              wake_timeout_s: 3600.0
          routes:
            assistant:
              glm-4.7: 90.0
              kimi-k3: 10.0
          keys_required: true
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          target_ongoing_requests: 2
          upscale_delay_s: 10
          downscale_delay_s: 300
          look_back_period_s: 12
          policy:
            policy_function: guiderail.deployments.pressure:replicas_needed
        max_ongoing_requests: 100000
        graceful_shutdown_timeout_s: 1800
        health_check_period_s: 2
        health_check_timeout_s: 10
        ray_actor_options:
          num_cpus: 1
          label_selector:
            guiderail-role: '!engine'
        logging_config:
          enable_access_log: false
        request_router_config:
          request_router_class: guiderail.deployments.ingress.routing.replica_router.PreprocessorRouter
        max_replicas_per_node: 1
      - name: GrammarService
        user_config:
          models:
            glm-4.7:
              source: zai-org/GLM-4.7-FP8
              family: glm47
              tensor_parallel: 4
              node_labels:
                gpu: h200
              speculative:
                method: mtp
                num_speculative_tokens: 1
              grammar_drafts: true
              engine:
                gpu_memory_utilization: 0.95
                max_model_len: 202752
                max_num_seqs: 8
                override_generation_config:
                  top_p: 0.95
              chat_template_kwargs:
                clear_thinking: false
              replicas:
                max: 2
                target_requests: 4
              max_queued: 32
              wake_timeout_s: 1800.0
            kimi-k3:
              source: moonshotai/Kimi-K3
              family: kimi_k3
              tensor_parallel: 8
              node_labels:
                gpu: b300
              speculative:
                method: dspark
                model: RedHatAI/Kimi-K3-speculator.dspark
                num_speculative_tokens: 8
                draft_sample_method: probabilistic
                rejection_sample_method: block
              trust_remote_code: true
              engine:
                gpu_memory_utilization: 0.95
                max_num_seqs: 24
                load_format: fastsafetensors
                enable_flashinfer_autotune: false
                enable_prefix_caching: true
                kv_cache_dtype: fp8
                attention_config:
                  use_prefill_query_quantization: true
                  mla_prefill_backend: flashinfer
                max_model_len: -1
                override_generation_config:
                  top_p: 0.95
              env:
                VLLM_ALLREDUCE_USE_FLASHINFER: '1'
                VLLM_ENGINE_READY_TIMEOUT_S: '3600'
              wake_timeout_s: 3600.0
          routes:
            assistant:
              glm-4.7: 90.0
              kimi-k3: 10.0
          keys_required: true
        autoscaling_config:
          min_replicas: 1
          max_replicas: 1
          target_ongoing_requests: 4
          upscale_delay_s: 10
          downscale_delay_s: 300
          look_back_period_s: 12
        max_ongoing_requests: 100000
        graceful_shutdown_timeout_s: 1800
        health_check_period_s: 2
        health_check_timeout_s: 10
        ray_actor_options:
          num_cpus: 1
          label_selector:
            guiderail-role: '!engine'
        logging_config:
          enable_access_log: false
        max_replicas_per_node: 1
    - name: model-glm-4.7
      route_prefix: null
      import_path: guiderail.cluster.manifests.applications:engine_pool
      args:
        model: glm-4.7
        settings:
          source: zai-org/GLM-4.7-FP8
          family: glm47
          tensor_parallel: 4
          node_labels:
            gpu: h200
          speculative:
            method: mtp
            num_speculative_tokens: 1
          grammar_drafts: true
          engine:
            gpu_memory_utilization: 0.95
            max_model_len: 202752
            max_num_seqs: 8
            override_generation_config:
              top_p: 0.95
        device: gpu
        redis_url: null
        warm_keys: 64
      deployments:
      - name: Engine
        user_config:
          max_queued: 32
          stall_timeout_s: 20
        autoscaling_config:
          min_replicas: 1
          max_replicas: 2
          target_ongoing_requests: 4
          upscale_delay_s: 15
          downscale_delay_s: 900
          look_back_period_s: 12
          policy:
            policy_function: guiderail.deployments.pressure:replicas_needed
        max_ongoing_requests: 100040
        max_queued_requests: 160
        request_router_config:
          request_router_class: guiderail.deployments.ingress.routing.replica_router.AffinityRouter
          request_routing_stats_period_s: 0.5
        graceful_shutdown_timeout_s: 1800
        health_check_period_s: 1
        health_check_timeout_s: 10
        logging_config:
          enable_access_log: false
        ray_actor_options:
          num_cpus: 4
          num_gpus: 4
        placement_group_bundles:
        - CPU: 4
          GPU: 4
        placement_group_strategy: STRICT_PACK
        placement_group_bundle_label_selector:
        - gpu: h200
          guiderail-group: gpu-glm-4-7-0f694744
      - name: Pool
        autoscaling_config:
          min_replicas: 0
          initial_replicas: 0
          max_replicas: 1
        ray_actor_options:
          num_cpus: 0
    - name: model-kimi-k3
      route_prefix: null
      import_path: guiderail.cluster.manifests.applications:engine_pool
      args:
        model: kimi-k3
        settings:
          source: moonshotai/Kimi-K3
          family: kimi_k3
          tensor_parallel: 8
          node_labels:
            gpu: b300
          speculative:
            method: dspark
            model: RedHatAI/Kimi-K3-speculator.dspark
            num_speculative_tokens: 8
            draft_sample_method: probabilistic
            rejection_sample_method: block
          trust_remote_code: true
          engine:
            gpu_memory_utilization: 0.95
            max_num_seqs: 24
            load_format: fastsafetensors
            enable_flashinfer_autotune: false
            enable_prefix_caching: true
            kv_cache_dtype: fp8
            attention_config:
              use_prefill_query_quantization: true
              mla_prefill_backend: flashinfer
            max_model_len: -1
            override_generation_config:
              top_p: 0.95
          env:
            VLLM_ALLREDUCE_USE_FLASHINFER: '1'
            VLLM_ENGINE_READY_TIMEOUT_S: '3600'
        device: gpu
        redis_url: null
        warm_keys: 64
      deployments:
      - name: Engine
        user_config:
          max_queued: 64
          stall_timeout_s: 20
        autoscaling_config:
          min_replicas: 1
          max_replicas: 1
          target_ongoing_requests: 18
          upscale_delay_s: 15
          downscale_delay_s: 900
          look_back_period_s: 12
          policy:
            policy_function: guiderail.deployments.pressure:replicas_needed
        max_ongoing_requests: 100088
        max_queued_requests: 176
        request_router_config:
          request_router_class: guiderail.deployments.ingress.routing.replica_router.AffinityRouter
          request_routing_stats_period_s: 0.5
        graceful_shutdown_timeout_s: 1800
        health_check_period_s: 1
        health_check_timeout_s: 10
        logging_config:
          enable_access_log: false
        ray_actor_options:
          num_cpus: 8
          num_gpus: 8
          runtime_env:
            env_vars:
              VLLM_ALLREDUCE_USE_FLASHINFER: '1'
              VLLM_ENGINE_READY_TIMEOUT_S: '3600'
        placement_group_bundles:
        - CPU: 8
          GPU: 8
        placement_group_strategy: STRICT_PACK
        placement_group_bundle_label_selector:
        - gpu: b300
          guiderail-group: gpu-kimi-k3
      - name: Pool
        autoscaling_config:
          min_replicas: 0
          initial_replicas: 0
          max_replicas: 1
        ray_actor_options:
          num_cpus: 0
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
      secretName: guiderail-ray-token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
    gcsFaultToleranceOptions:
      redisAddress: guiderail-gcs-redis:6379
      redisPassword:
        valueFrom:
          secretKeyRef:
            name: guiderail
            key: gcs-redis-password
    headGroupSpec:
      rayStartParams:
        num-cpus: '0'
      template:
        metadata:
          labels:
            guiderail-role: head
        spec:
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray
            image: guiderail:0.1.0-gpu
            env:
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '14400'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
              value: '2'
            - name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH
              value: '536870912'
            - name: RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE
              value: '1'
            - name: RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S
              value: '2'
            - name: RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S
              value: '2'
            - name: RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH
              value: guiderail.cluster.manifests.controller_hook.adjust_controller
            - name: RAY_process_group_cleanup_enabled
              value: '1'
            - name: RAY_worker_niceness
              value: '0'
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: VLLM_NO_USAGE_STATS
              value: '1'
            - name: HF_HOME
              value: /models/.huggingface
            - name: VLLM_CACHE_ROOT
              value: /models/.vllm
            - name: RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES
              value: '536870912'
            - name: GUIDERAIL_API_KEYS
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: api-keys
            - name: GUIDERAIL_REDIS_URL
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: grammar-redis-url
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: hf-token
                  optional: true
            ports:
            - name: metrics
              containerPort: 8080
            - name: serve
              containerPort: 8000
            - name: gcs-server
              containerPort: 6379
            - name: dashboard
              containerPort: 8265
            resources:
              requests:
                cpu: 2
                memory: 8Gi
              limits:
                memory: 8Gi
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: models
              mountPath: /models
            - name: shared-memory
              mountPath: /dev/shm
          volumes:
          - name: models
            persistentVolumeClaim:
              claimName: guiderail-models
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: 1Gi
    workerGroupSpecs:
    - groupName: front
      minReplicas: 1
      maxReplicas: 100000
      rayStartParams:
        num-cpus: '3'
      template:
        metadata:
          labels:
            guiderail-role: front
        spec:
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray
            image: guiderail:0.1.0-gpu
            env:
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '14400'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
              value: '2'
            - name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH
              value: '536870912'
            - name: RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE
              value: '1'
            - name: RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S
              value: '2'
            - name: RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S
              value: '2'
            - name: RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH
              value: guiderail.cluster.manifests.controller_hook.adjust_controller
            - name: RAY_process_group_cleanup_enabled
              value: '1'
            - name: RAY_worker_niceness
              value: '0'
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: VLLM_NO_USAGE_STATS
              value: '1'
            - name: HF_HOME
              value: /models/.huggingface
            - name: VLLM_CACHE_ROOT
              value: /models/.vllm
            - name: RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES
              value: '536870912'
            - name: GUIDERAIL_API_KEYS
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: api-keys
            - name: GUIDERAIL_REDIS_URL
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: grammar-redis-url
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: hf-token
                  optional: true
            ports:
            - name: metrics
              containerPort: 8080
            - name: serve
              containerPort: 8000
            resources:
              requests:
                cpu: 4
                memory: 16Gi
              limits:
                memory: 16Gi
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: models
              mountPath: /models
            - name: shared-memory
              mountPath: /dev/shm
            lifecycle:
              preStop:
                exec:
                  command:
                  - bash
                  - -c
                  - ray drain-node --address "$RAY_ADDRESS" --reason DRAIN_NODE_REASON_PREEMPTION --reason-message pod-deleted --deadline-remaining-seconds 3600 && while pgrep -x raylet >/dev/null; do sleep 2; done
            readinessProbe:
              httpGet:
                path: /-/healthz
                port: 8000
              periodSeconds: 5
              timeoutSeconds: 3
              failureThreshold: 2
          volumes:
          - name: models
            persistentVolumeClaim:
              claimName: guiderail-models
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: 1Gi
          terminationGracePeriodSeconds: 3660
          topologySpreadConstraints:
          - topologyKey: kubernetes.io/hostname
            maxSkew: 1
            whenUnsatisfiable: ScheduleAnyway
            labelSelector:
              matchLabels:
                guiderail-role: front
            matchLabelKeys:
            - ray.io/cluster
          - topologyKey: topology.kubernetes.io/zone
            maxSkew: 1
            whenUnsatisfiable: ScheduleAnyway
            labelSelector:
              matchLabels:
                guiderail-role: front
            matchLabelKeys:
            - ray.io/cluster
    - numOfHosts: 1
      labels:
        gpu: h200
        guiderail-role: engine
        guiderail-group: gpu-glm-4-7-0f694744
      groupName: gpu-glm-4-7-0f694744
      minReplicas: 0
      maxReplicas: 100000
      rayStartParams:
        num-cpus: '20'
      template:
        metadata:
          labels:
            guiderail-role: engine
        spec:
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray
            image: guiderail:0.1.0-gpu
            env:
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '14400'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
              value: '2'
            - name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH
              value: '536870912'
            - name: RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE
              value: '1'
            - name: RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S
              value: '2'
            - name: RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S
              value: '2'
            - name: RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH
              value: guiderail.cluster.manifests.controller_hook.adjust_controller
            - name: RAY_process_group_cleanup_enabled
              value: '1'
            - name: RAY_worker_niceness
              value: '0'
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: VLLM_NO_USAGE_STATS
              value: '1'
            - name: HF_HOME
              value: /models/.huggingface
            - name: VLLM_CACHE_ROOT
              value: /models/.vllm
            - name: RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES
              value: '536870912'
            - name: GUIDERAIL_API_KEYS
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: api-keys
            - name: GUIDERAIL_REDIS_URL
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: grammar-redis-url
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: hf-token
                  optional: true
            ports:
            - name: metrics
              containerPort: 8080
            resources:
              requests:
                cpu: 20
                memory: 256Gi
                nvidia.com/gpu: 4
              limits:
                memory: 256Gi
                nvidia.com/gpu: 4
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: models
              mountPath: /models
            - name: shared-memory
              mountPath: /dev/shm
            lifecycle:
              preStop:
                exec:
                  command:
                  - bash
                  - -c
                  - ray drain-node --address "$RAY_ADDRESS" --reason DRAIN_NODE_REASON_PREEMPTION --reason-message pod-deleted --deadline-remaining-seconds 3600 && while pgrep -x raylet >/dev/null; do sleep 2; done
            readinessProbe:
              httpGet:
                path: /api/healthz
                port: 52365
              periodSeconds: 5
              timeoutSeconds: 3
              failureThreshold: 2
          volumes:
          - name: models
            persistentVolumeClaim:
              claimName: guiderail-models
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: 16Gi
          terminationGracePeriodSeconds: 3660
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule
          nodeSelector:
            gpu: h200
    - numOfHosts: 1
      labels:
        gpu: b300
        guiderail-role: engine
        guiderail-group: gpu-kimi-k3
      groupName: gpu-kimi-k3
      minReplicas: 0
      maxReplicas: 100000
      rayStartParams:
        num-cpus: '36'
      template:
        metadata:
          labels:
            guiderail-role: engine
        spec:
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray
            image: guiderail:0.1.0-gpu
            env:
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '14400'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
              value: '2'
            - name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH
              value: '536870912'
            - name: RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE
              value: '1'
            - name: RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S
              value: '2'
            - name: RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S
              value: '2'
            - name: RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH
              value: guiderail.cluster.manifests.controller_hook.adjust_controller
            - name: RAY_process_group_cleanup_enabled
              value: '1'
            - name: RAY_worker_niceness
              value: '0'
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: VLLM_NO_USAGE_STATS
              value: '1'
            - name: HF_HOME
              value: /models/.huggingface
            - name: VLLM_CACHE_ROOT
              value: /models/.vllm
            - name: RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES
              value: '536870912'
            - name: GUIDERAIL_API_KEYS
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: api-keys
            - name: GUIDERAIL_REDIS_URL
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: grammar-redis-url
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: hf-token
                  optional: true
            ports:
            - name: metrics
              containerPort: 8080
            resources:
              requests:
                cpu: 36
                memory: 512Gi
                nvidia.com/gpu: 8
              limits:
                memory: 512Gi
                nvidia.com/gpu: 8
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: models
              mountPath: /models
            - name: shared-memory
              mountPath: /dev/shm
            lifecycle:
              preStop:
                exec:
                  command:
                  - bash
                  - -c
                  - ray drain-node --address "$RAY_ADDRESS" --reason DRAIN_NODE_REASON_PREEMPTION --reason-message pod-deleted --deadline-remaining-seconds 3600 && while pgrep -x raylet >/dev/null; do sleep 2; done
            readinessProbe:
              httpGet:
                path: /api/healthz
                port: 52365
              periodSeconds: 5
              timeoutSeconds: 3
              failureThreshold: 2
          volumes:
          - name: models
            persistentVolumeClaim:
              claimName: guiderail-models
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: 32Gi
          terminationGracePeriodSeconds: 3660
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule
          nodeSelector:
            gpu: b300
