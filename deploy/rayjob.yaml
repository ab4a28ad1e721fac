# One scoring run on a dedicated cluster, for KubeRay 1.6 or newer. Fill in the REPLACE values.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: defectray-score
spec:
  entrypoint: python /app/jobs/run.py s3://REPLACE-bucket/inspection/inspection.yaml  # a copy of inspection.yaml
  activeDeadlineSeconds: 79200  # 22 hours; the next run scores the remaining images
  backoffLimit: 0  # a retry would hide a failed run; see nightly.yaml
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 120}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "2"}  # 2 of 4 CPUs; the others are reserved for Ray and the driver
      template:
        spec:
          serviceAccountName: defectray-head  # gets the autoscaler's permissions, so workers use another account
          securityContext: {runAsNonRoot: true}
          containers:
            - name: head
              image: REPLACE-image
              resources:
                requests: {cpu: "4", memory: 12Gi}
                limits: {cpu: "4", memory: 12Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 10
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: defectray-worker
            securityContext: {runAsNonRoot: true}
            nodeSelector: {REPLACE-spot-label: REPLACE-spot-value}
            containers:
              - name: worker
                image: REPLACE-image
                resources:
                  requests: {cpu: "14", memory: 24Gi}
                  limits: {cpu: "14", memory: 24Gi}
