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
    name: guiderail-gpu-glm-4-7-0f694744
  spec:
    selector:
      matchLabels:
        guiderail-group: gpu-glm-4-7-0f694744
    minAvailable: 0
    unhealthyPodEvictionPolicy: AlwaysAllow
