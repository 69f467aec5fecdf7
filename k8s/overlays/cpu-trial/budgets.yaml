apiVersion: v1
kind: List
items:
- apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata:
    name: guiderail-front
  spec:
    selector:
      matchLabels:
        guiderail-role: front
    minAvailable: 0
    unhealthyPodEvictionPolicy: AlwaysAllow
