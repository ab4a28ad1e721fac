# Creates the RayJob of rayjob.yaml every night, and fails if it fails. KubeRay's RayCronJob would allow overlapping runs.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: defectray-nightly
spec:
  schedule: "0 1 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A retry would skip the images that made the run fail, and succeed. The next night resumes an interrupted run.
      backoffLimit: 0
      template:
        spec:
          serviceAccountName: defectray-nightly
          restartPolicy: Never
          volumes:
            - {name: rayjob, configMap: {name: defectray-rayjob}}
          containers:
            - name: run
              image: REPLACE-image-with-kubectl-and-sh
              volumeMounts:
                - {name: rayjob, mountPath: /job}
              command:
                - sh
                - -ec
                - |
                  kubectl delete -f /job/rayjob.yaml --ignore-not-found
                  kubectl create -f /job/rayjob.yaml
                  kubectl wait -f /job/rayjob.yaml --for=jsonpath='{.status.endTime}' --timeout=23h
                  test "$(kubectl get -f /job/rayjob.yaml -o jsonpath='{.status.jobStatus}')" = SUCCEEDED
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: defectray-nightly
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: defectray-nightly
rules:
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [create, list, watch]}
  - {apiGroups: [ray.io], resources: [rayjobs], resourceNames: [defectray-score], verbs: [get, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: defectray-nightly
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: defectray-nightly}
subjects:
  - {kind: ServiceAccount, name: defectray-nightly}
