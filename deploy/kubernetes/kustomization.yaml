# docs/deploying.md tells how to apply this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [fuzzyserve.yaml, redis.yaml]

images:
  - name: fuzzyserve
    newName: fuzzyserve  # where you pushed the image
    newTag: local

secretGenerator:
  - name: fuzzyserve
    envs: [secrets.env]  # yours to write, and ignored by git
