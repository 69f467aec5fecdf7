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
    minAvailable: 1
    unhealthyPodEvictionPolicy: AlwaysAllow
- apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata:
    name: guiderail-gpu-kimi-k3
  spec:
    selector:
      matchLabels:
        guiderail-group: gpu-kimi-k3
    minAvailable: 1
    unhealthyPodEvictionPolicy: AlwaysAllow
