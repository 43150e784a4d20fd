<JobTemplate Name="Slow">
  <TemplateItem PropertyName="SubmissionFilters" Default="" ValueRange="slow-submission" />
  <TemplateItem PropertyName="ActivationFilters" Default="" ValueRange="licenses,slow-activation" />
</JobTemplate>
