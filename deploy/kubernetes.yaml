# Three replicas that balance syslog messages over the pods of a headless Service named `collectors`.
# Each keeps messages on a volume of its own while no collector takes them.
# Push the image to your registry, and put its name below.
apiVersion: v1
kind: ConfigMap
metadata:
  name: pipewright
data:
  pipewright.toml: |
    [admin]
    metrics = ":9100"

    [listener.syslog]
    bind = ":5514"
    pipeline = ["syslog", { type = "forward", to = "collectors", per = "frame" }]

    [upstream.collectors]
    servers = [{ address = "collectors:6514", expand = true }]
    spool = { size = "8GiB" }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pipewright
spec:
  replicas: 3
  serviceName: pipewright-pods
  # Replicas share nothing, so none need wait for another to start.
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: pipewright }
  template:
    metadata:
      labels: { app: pipewright }
    spec:
      securityContext:
        # Lets the image's user write to the volume.
        fsGroup: 65532
        # By default, every mount would open a spool's files to the group.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: pipewright
          image: pipewright:0.1.0
          args: ["run", "--watch"]
          ports:
            - { name: syslog, containerPort: 5514 }
            - { name: metrics, containerPort: 9100 }
          readinessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 2
            # The daemon gives its event loops 2s to answer, and the default here is 1s.
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 3
          lifecycle:
            # Keeps accepting until the Service has stopped sending clients here (Kubernetes 1.30).
            preStop:
              sleep: { seconds: 5 }
          resources:
            requests: { cpu: 250m, memory: 128Mi }
            # Above `buffer_limit`, which is 512MiB by default.
            limits: { memory: 768Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            # No subPath, which would never see a change.
            - { name: config, mountPath: /etc/pipewright, readOnly: true }
            - { name: state, mountPath: /var/lib/pipewright }
      volumes:
        - name: config
          configMap: { name: pipewright }
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          # Above the `size` of all spools together, since the file system takes its share.
          requests: { storage: 10Gi }
---
# Gives each replica a name, such as pipewright-0.pipewright-pods.
apiVersion: v1
kind: Service
metadata:
  name: pipewright-pods
spec:
  clusterIP: None
  selector: { app: pipewright }
  ports:
    - { name: metrics, port: 9100, targetPort: metrics }
---
apiVersion: v1
kind: Service
metadata:
  name: pipewright
spec:
  selector: { app: pipewright }
  ports:
    - { name: syslog, port: 5514, targetPort: syslog }
