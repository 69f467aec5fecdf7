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
            smollm2:
              source: HuggingFaceTB/SmolLM2-135M-Instruct
              engine:
                max_model_len: 2048
              replicas:
                max: 2
          keys_required: true
        autoscaling_config:
          min_replicas: 1
          max_replicas: 1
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
            smollm2:
              source: HuggingFaceTB/SmolLM2-135M-Instruct
              engine:
                max_model_len: 2048
              replicas:
                max: 2
          keys_required: true
        autoscaling_config:
          min_replicas: 1
          max_replicas: 1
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
            smollm2:
              source: HuggingFaceTB/SmolLM2-135M-Instruct
              engine:
                max_model_len: 2048
              replicas:
                max: 2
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
    - name: model-smollm2
      route_prefix: null
      import_path: guiderail.cluster.manifests.applications:engine_pool
      args:
        model: smollm2
        settings:
          source: HuggingFaceTB/SmolLM2-135M-Instruct
          engine:
            max_model_len: 2048
        device: cpu
        redis_url: null
        warm_keys: 64
      deployments:
      - name: Engine
        user_config:
          max_queued: 64
          stall_timeout_s: 20
        autoscaling_config:
          min_replicas: 1
          max_replicas: 2
          target_ongoing_requests: 12
          upscale_delay_s: 15
          downscale_delay_s: 900
          look_back_period_s: 12
          policy:
            policy_function: guiderail.deployments.pressure:replicas_needed
        max_ongoing_requests: 100080
        max_queued_requests: 320
        request_router_config:
          request_router_class: guiderail.deployments.ingress.routing.replica_router.AffinityRouter
          request_routing_stats_period_s: 0.5
        graceful_shutdown_timeout_s: 1800
        health_check_period_s: 1
        health_check_timeout_s: 10
        logging_config:
          enable_access_log: false
        ray_actor_options:
          num_cpus: 1
        placement_group_bundles:
        - CPU: 1
        placement_group_strategy: STRICT_PACK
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
            image: guiderail:0.1.0-cpu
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
                cpu: 1
                memory: 4Gi
              limits:
                memory: 4Gi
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
    - groupName: cpu
      minReplicas: 1
      maxReplicas: 100000
      rayStartParams:
        num-cpus: '4'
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
            image: guiderail:0.1.0-cpu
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
                cpu: 2
                memory: 10Gi
              limits:
                memory: 10Gi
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
