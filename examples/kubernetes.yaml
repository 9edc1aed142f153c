# One server. Build the image from the Dockerfile, and create its two secrets first:
#   kubectl create secret generic nearkin-keys --from-literal=read-write="$(openssl rand -hex 24)"
#   kubectl create secret tls nearkin-tls --cert=server.pem --key=server.key
apiVersion: v1
kind: Service
metadata:
  name: nearkin
spec:
  selector: {app: nearkin}
  ports:
    - {name: grpc, port: 7464}
    - {name: https, port: 7465}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nearkin
spec:
  serviceName: nearkin
  replicas: 1 # a second would have data of its own
  selector:
    matchLabels: {app: nearkin}
  template:
    metadata:
      labels: {app: nearkin}
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: nearkin
          image: nearkin:0.2.0
          env:
            - name: NEARKIN_SERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: nearkin-keys, key: read-write}
            - {name: NEARKIN_SERVE_TLS_CERT, value: /tls/tls.crt}
            - {name: NEARKIN_SERVE_TLS_KEY, value: /tls/tls.key}
            - {name: NEARKIN_SERVE_METRICS_HOST, value: 0.0.0.0}
            - {name: NEARKIN_SERVE_METRICS_PORT, value: "9464"}
          ports:
            - {name: grpc, containerPort: 7464}
            - {name: https, containerPort: 7465}
            - {name: metrics, containerPort: 9464}
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            initialDelaySeconds: 5
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi} # the memory budget follows this
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: tls, secret: {secretName: nearkin-tls}}
        - {name: scratch, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
