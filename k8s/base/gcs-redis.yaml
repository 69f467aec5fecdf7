# Ray's own state, so that the cluster outlives its head pod. It must never evict.
apiVersion: v1
kind: Service
metadata:
  name: guiderail-gcs-redis
spec:
  selector:
    guiderail-store: gcs-redis
  ports:
    - name: redis
      port: 6379
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: guiderail-gcs-redis
spec:
  serviceName: guiderail-gcs-redis
  replicas: 1
  selector:
    matchLabels:
      guiderail-store: gcs-redis
  template:
    metadata:
      labels:
        guiderail-store: gcs-redis
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: redis
          image: redis:7.4
          args:
            - --requirepass
            - $(PASSWORD)
            - --maxmemory-policy
            - noeviction
            - --appendonly
            - "yes"
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: gcs-redis-password
          ports:
            - name: redis
              containerPort: 6379
          readinessProbe:
            tcpSocket:
              port: redis
          resources:
            requests:
              cpu: 100m
              memory: 512Mi
            limits:
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 8Gi
