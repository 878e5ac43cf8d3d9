# Frontends and workers that find each other through an etcd at etcd:2379.
# Create their secrets first:
#   kubectl create secret generic dyn --from-literal=link-secret=$(openssl rand -hex 32) \
#     --from-literal=api-key=$(openssl rand -hex 16)
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dyn-frontend
spec:
  replicas: 2
  selector:
    matchLabels: {app: dyn-frontend}
  template:
    metadata:
      labels: {app: dyn-frontend}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60 # covers the preStop sleep, the drain and the exit
      containers:
        - name: dyn
          image: dyn-frontend
          args: [frontend, --host, 0.0.0.0, --dyn-discovery, "etcd://etcd:2379/dyn", --dyn-log-format, json]
          env:
            - name: DYN_LINK_SECRET
              valueFrom:
                secretKeyRef: {name: dyn, key: link-secret}
            - name: DYN_API_KEY
              valueFrom:
                secretKeyRef: {name: dyn, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 9 # gives the launcher time to restart a frozen frontend
          lifecycle:
            preStop: # waits until the Service stops sending requests to this pod
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "1", memory: 512Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: dyn
spec:
  selector: {app: dyn-frontend}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dyn-worker
spec:
  replicas: 3
  progressDeadlineSeconds: 1860 # longer than --dyn-startup-timeout
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # so a rollout needs no spare GPU
  selector:
    matchLabels: {app: dyn-worker}
  template:
    metadata:
      labels: {app: dyn-worker}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: dyn
          image: dyn-worker
          args:
            - worker
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --backend=vllm
            - --dyn-discovery=etcd://etcd:2379/dyn
            - --dyn-link-port=7000
            - --dyn-log-format=json
          env:
            - name: DYN_LINK_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: DYN_LINK_SECRET
              valueFrom:
                secretKeyRef: {name: dyn, key: link-secret}
          ports:
            - {name: link, containerPort: 7000}
          # There is no liveness probe: the launcher restarts its workers, and exits if it cannot.
          readinessProbe:
            exec:
              command: [dyn, status]
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /home/dyn/.cache}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: cache # use a PersistentVolumeClaim so that new pods skip the model download
          emptyDir: {}
