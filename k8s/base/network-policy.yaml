# Ray's traffic is not encrypted and its token runs code, so only the API is open to clients.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: guiderail-ray
spec:
  podSelector:
    matchExpressions:
      - {key: guiderail-role, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: guiderail-role, operator: Exists}
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              guiderail-client: "true"
      ports:
        - port: serve
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/name: kuberay-operator
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
      ports:
        - port: dashboard
        - port: serve
    - from:
        - namespaceSelector:
            matchLabels:
              guiderail-monitoring: "true"
      ports:
        - port: metrics
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: guiderail-redis
spec:
  podSelector:
    matchExpressions:
      - {key: guiderail-store, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: guiderail-role, operator: Exists}
        - podSelector:
            matchLabels:
              ray.io/node-type: redis-cleanup
      ports:
        - port: redis
