# Each Ray pod exports the metrics of its own replicas, behind Ray's token.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: guiderail
spec:
  selector:
    matchExpressions:
      - {key: guiderail-role, operator: Exists}
  podTargetLabels: [guiderail-role, ray.io/cluster]
  podMetricsEndpoints:
    - port: metrics
      authorization:
        type: Bearer
        credentials:
          name: guiderail-ray-token
          key: auth_token
