# An MLflow server at http://mlflow:5000, with its records in PostgreSQL and its files in S3.
# It has no login and no address outside the cluster. docs/guides/kubernetes.md fills in YOUR-BUCKET and the
# image, and makes the Secret `mlflow-database`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  strategy: {type: Recreate} # two servers must not migrate one database
  selector:
    matchLabels: {app: mlflow}
  template:
    metadata:
      labels: {app: mlflow}
    spec:
      serviceAccountName: mlflow
      enableServiceLinks: false # or the Service would set MLFLOW_PORT, which MLflow reads as a number
      containers:
        - name: mlflow
          image: rayft:0.1.0
          command:
            - mlflow
            - server
            - --host=0.0.0.0
            - --port=5000
            - --workers=2
            - --allowed-hosts=mlflow:5000,mlflow.default.svc.cluster.local:5000,localhost:*,127.0.0.1:*
            - --backend-store-uri=postgresql+psycopg2://mlflow@mlflow-database/mlflow
            - --artifacts-destination=s3://YOUR-BUCKET/mlflow
          env:
            - {name: MLFLOW_DISABLE_TELEMETRY, value: "true"}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"} # a dozen processes that rayft never uses
            - name: PGPASSWORD # read by the driver itself, so it shows in no URI
              valueFrom:
                secretKeyRef: {name: mlflow-database, key: password}
          readinessProbe:
            httpGet: {path: /health, port: 5000}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app: mlflow}
  ports:
    - port: 5000
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: mlflow-gp3
provisioner: ebs.csi.aws.com
volumeBindingMode: WaitForFirstConsumer
parameters: {type: gp3, encrypted: "true"}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mlflow-database
spec:
  serviceName: mlflow-database
  selector:
    matchLabels: {app: mlflow-database}
  template:
    metadata:
      labels: {app: mlflow-database}
    spec:
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: mlflow}
            - {name: PGDATA, value: /var/lib/postgresql/data/db} # the disk's root holds lost+found
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: mlflow-database, key: password}
          readinessProbe:
            exec:
              command: [pg_isready, --username=mlflow]
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        storageClassName: mlflow-gp3
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow-database
spec:
  clusterIP: None
  selector: {app: mlflow-database}
  ports:
    - port: 5432
