# Compiled grammars and stored responses. When it is full, the least recently used go.
# The usage has no expiry, and so stays.
apiVersion: v1
kind: Service
metadata:
  name: guiderail-grammar-redis
spec:
  selector:
    guiderail-store: grammar-redis
  ports:
    - name: redis
      port: 6379
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: guiderail-grammar-redis
spec:
  serviceName: guiderail-grammar-redis
  replicas: 1
  selector:
    matchLabels:
      guiderail-store: grammar-redis
  template:
    metadata:
      labels:
        guiderail-store: grammar-redis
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
            - --maxmemory
            - 2gb
            - --maxmemory-policy
            - volatile-lru
            - --save
            - "300"
            - "1"
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef:
                  name: guiderail
                  key: grammar-redis-password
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
