# kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [accounts.yaml, nightly.yaml]
configMapGenerator:
  - {name: defectray-rayjob, files: [rayjob.yaml]}
