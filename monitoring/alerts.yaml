# Prometheus alert rules. docs/operations.md says what to do about each.
groups:
  - name: guiderail
    rules:
      - alert: GuiderailErrors
        expr: |
          sum by (model) (rate(ray_guiderail_requests_total{outcome=~"error|unavailable"}[5m]))
            / sum by (model) (rate(ray_guiderail_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Over 1% of the requests for {{ $labels.model }} fail"
      - alert: GuiderailOverloaded
        expr: |
          sum by (model) (rate(ray_guiderail_requests_total{outcome="overloaded"}[5m]))
            / sum by (model) (rate(ray_guiderail_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "Over 5% of the requests for {{ $labels.model }} get 429"
      - alert: GuiderailArmDown
        expr: sum by (route, model) (rate(ray_guiderail_fallbacks_total[5m])) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.route }} sends the callers of {{ $labels.model }} to other arms"
      - alert: GuiderailGuardTripped
        expr: max by (route, model) (ray_guiderail_guard_tripped) > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.model }} fails, so {{ $labels.route }} gives it no traffic until the next apply"
      - alert: GuiderailReplicaLost
        expr: sum by (model) (increase(ray_guiderail_resumes_total[15m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: "Streams of {{ $labels.model }} lost a replica and moved"
      - alert: GuiderailSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (model, le) (rate(ray_guiderail_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "One request in 20 for {{ $labels.model }} waits over 10 s for its first token"
      - alert: GuiderailCallsMisfit
        expr: |
          sum by (model) (rate(ray_guiderail_misfit_calls_total[30m]))
            / sum by (model) (rate(ray_guiderail_calls_total[30m])) > 0.02
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "Over 2% of the tool calls of {{ $labels.model }} miss their schema"
      - alert: GuiderailGrammarsLoosened
        expr: sum by (model) (increase(ray_guiderail_loosened_grammars_total[30m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: "A tool grammar of {{ $labels.model }} was refused, so only names were enforced"
      - alert: GuiderailKvCacheFull
        expr: avg by (model_name) (ray_vllm_kv_cache_usage_perc) > 0.95
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "The KV cache of {{ $labels.model_name }} is full, so requests are preempted"
      - alert: GuiderailKvNotTransferred
        expr: |
          sum by (model) (rate(ray_guiderail_prefills_total{outcome="leased"}[15m])) > 0 and
            sum by (model) (rate(ray_guiderail_engine_prompt_tokens_total{source="transferred"}[15m])) == 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Decoders of {{ $labels.model }} recompute all that its prefillers lend them"
      - alert: GuiderailRedisDown
        expr: max by (kind) (ray_guiderail_trouble{kind="redis_is_down"}) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "An ingress cannot reach Redis, so it stores no response"
      - alert: GuiderailReplicasMissing
        expr: max by (kind) (ray_guiderail_trouble{kind=~"missing_.*"}) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "A deployment is below its least replicas ({{ $labels.kind }})"
      - alert: GuiderailEngineStalled
        expr: max by (model) (max_over_time(ray_guiderail_engine_since_step_seconds[5m])) > 15
        labels: {severity: ticket}
        annotations:
          summary: "An engine of {{ $labels.model }} took no step for 15 s"
      - alert: GuiderailReportsStopped
        expr: max by (kind) (ray_guiderail_trouble{kind="silent_models"}) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "An engine replica, or Serve's controller, has stopped reporting"
      - alert: GuiderailStreamsCut
        expr: sum by (cause) (increase(ray_guiderail_cut_streams_total[15m])) > 10
        labels: {severity: ticket}
        annotations:
          summary: "Streams end early ({{ $labels.cause }})"
      - alert: GuiderailIngressLost
        expr: sum by (model) (increase(ray_guiderail_engine_orphaned_turns_total[15m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: "An ingress vanished while it ran turns of {{ $labels.model }}"
      - alert: GuiderailManyRefusals
        expr: sum by (status) (rate(ray_guiderail_error_replies_total{status=~"4.."}[5m])) > 5
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Over 5 requests a second get a {{ $labels.status }}"
